//! From a task's `consul` block to the first record of its token.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::environment::is_denied;
use super::host::Host;
use super::services::services;
use super::spec::{Spec, run_key};
use crate::config::{ChangeMode, ScriptOptions, TokenOptions};
use crate::sandbox::User;
use crate::state::{
    Change, DeliveryState, ExtraFile, FilesSpec, Owner, Readers, Registration, Script, SupervisorNotice,
    TaskDir, TaskKind, TokenRecord, TokenSpec,
};
use crate::supervisor::KillPolicy;
use crate::task_dir::{IdentityNames, SI_TOKEN, TOKEN_VARIABLES};

pub fn for_process(
    host: &Host,
    task: &Spec,
    options: &TokenOptions,
    user: &User,
    is_proxy: bool,
) -> Result<TokenRecord> {
    let mut variables = Vec::new();
    for name in TOKEN_VARIABLES {
        if options.sets_variables() && !is_denied(name, &task.options.denied_envvars) {
            variables.push(name.to_owned());
        }
    }
    let kind = TaskKind::Process { run: run_key(&task.id), change: change(options, is_proxy), variables };
    let mut spec = spec(task, &task.dir.task, options, Readers::User { uid: user.uid, gid: user.gid }, kind);
    spec.splay = options.splay();
    spec.files.proxy = is_proxy;
    spec.files.connect = is_proxy || options.connect || task.dir.has(SI_TOKEN);
    Ok(record(host, spec, services(task, &options.service)?))
}

pub fn for_served(host: &Host, companion: &Spec, task: &str, options: &TokenOptions) -> TokenRecord {
    let readers =
        Readers::OfJwt { uid: options.uid, gid: options.gid, mode: options.perms.map(|perms| perms.0) };
    let kind = TaskKind::Served { companion: companion.dir.task.clone() };
    record(host, spec(companion, task, options, readers, kind), Vec::new())
}

pub fn extra_files(options: &TokenOptions) -> Arc<[ExtraFile]> {
    let files = options.file.iter();
    files
        .map(|file| ExtraFile { destination: file.destination.to_path_buf(), data: file.data.clone() })
        .collect()
}

fn change(options: &TokenOptions, is_proxy: bool) -> Change {
    // Envoy reads its token once, so only a restart reaches it.
    let mode = if is_proxy { ChangeMode::Restart } else { options.change_mode };
    match (mode, options.change_signal, options.change_script.clone()) {
        (ChangeMode::Restart, _, _) => {
            let policy = KillPolicy { signal: options.kill_signal, timeout: options.kill_timeout };
            Change::Notice(SupervisorNotice::Restart(policy.into()))
        }
        (ChangeMode::Signal, Some(signal), _) => Change::Notice(SupervisorNotice::Signal(signal.into())),
        (ChangeMode::Script, _, Some(ScriptOptions { command, args, timeout })) => {
            Change::Script(Script { command, args, timeout })
        }
        _ => Change::Noop,
    }
}

fn spec(from: &Spec, task: &str, options: &TokenOptions, readers: Readers, kind: TaskKind) -> TokenSpec {
    TokenSpec {
        owner: Owner { task: task.into(), ..from.owner.clone() },
        dir: TaskDir { task: task.into(), alloc_dir: from.dir.alloc_dir.clone() },
        identity: IdentityNames::named(options.identity.as_deref()).0,
        auth_method: options.auth_method.as_deref().map(Into::into),
        files: FilesSpec { readers, has_extra: !options.file.is_empty(), connect: false, proxy: false },
        splay: Duration::ZERO,
        logout_delay: options.logout_delay,
        task: kind,
    }
}

fn record(host: &Host, spec: TokenSpec, services: Vec<Registration>) -> TokenRecord {
    TokenRecord {
        boot: host.boot.clone(),
        spec: Arc::new(spec),
        delivery: DeliveryState::new(services),
        close_at: None,
        spare_jwt: None,
    }
}
