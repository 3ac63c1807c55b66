//! From a task's `consul` block to the first record of its token.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::environment::is_denied;
use super::host::Host;
use super::services::services;
use super::spec::{Spec, run_key};
use crate::config::{ChangeMode, Endpoint, PluginOptions, ScriptOptions, TokenOptions};
use crate::proxy::new_key;
use crate::sandbox::User;
use crate::state::{
    Change, DeliveryState, EndpointSpec, ExtraFile, FilesSpec, Listen, Owner, Readers, Registration, Script,
    SupervisorNotice, TaskDir, TaskKind, TokenRecord, TokenSpec,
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
    let mut spec =
        spec(task, task.owner.clone(), options, Readers::User { uid: user.uid, gid: user.gid }, kind);
    spec.splay = options.splay();
    spec.endpoint = endpoint(host, task, options)?;
    spec.outlasts_expiry = options.change_mode.is_none() && !is_proxy && is_batch(task);
    ensure!(
        spec.endpoint.is_none() || !is_proxy,
        "Envoy reaches Consul over gRPC, which an endpoint does not carry: remove endpoint"
    );
    spec.files.proxy = is_proxy;
    spec.files.connect = is_proxy || options.connect || task.dir.has(SI_TOKEN);
    Ok(record(host, spec, services(&run_key(&task.id), &task.ports, &options.service)?))
}

pub fn for_served(host: &Host, companion: &Spec, task: &str, options: &TokenOptions) -> Result<TokenRecord> {
    let readers =
        Readers::OfJwt { uid: options.uid, gid: options.gid, mode: options.perms.map(|perms| perms.0) };
    let kind = TaskKind::Served { companion: companion.dir.task.clone() };
    let owner = Arc::new(Owner { task: task.into(), ..Owner::clone(&companion.owner) });
    let mut spec = spec(companion, owner, options, readers, kind);
    spec.endpoint = endpoint(host, companion, options)?;
    Ok(record(host, spec, Vec::new()))
}

/// Nomad does not tell a driver a job's type. But only a dispatched or periodic job has a parent.
fn is_batch(task: &Spec) -> bool {
    task.env.get("NOMAD_JOB_PARENT_ID").is_some_and(|parent| !parent.is_empty())
}

fn endpoint(host: &Host, task: &Spec, options: &TokenOptions) -> Result<Option<EndpointSpec>> {
    let listen = match options.endpoint {
        None => return Ok(None),
        Some(Endpoint::Socket) => Listen::Socket { id: format!("{:016x}", fastrand::u64(..)) },
        Some(Endpoint::Tcp(address)) => Listen::Tcp { address, network: task.network.clone() },
    };
    check_endpoint(options, &host.options)?;
    Ok(Some(EndpointSpec { key: new_key()?, listen }))
}

pub fn check_endpoint(options: &TokenOptions, grants: &PluginOptions) -> Result<()> {
    ensure!(
        options.endpoint.is_none() || grants.allow_endpoint,
        "this node's plugin has allow_endpoint = false: remove endpoint from the consul block in the task's config"
    );
    Ok(())
}

pub fn extra_files(options: &TokenOptions) -> Arc<[ExtraFile]> {
    let files = options.file.iter();
    files
        .map(|file| ExtraFile { destination: file.destination.to_path_buf(), data: file.data.clone() })
        .collect()
}

fn change(options: &TokenOptions, is_proxy: bool) -> Change {
    // Envoy reads its token once, so only a restart reaches it.
    let mode = if is_proxy { ChangeMode::Restart } else { options.change_mode() };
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

fn spec(
    from: &Spec,
    owner: Arc<Owner>,
    options: &TokenOptions,
    readers: Readers,
    kind: TaskKind,
) -> TokenSpec {
    TokenSpec {
        dir: TaskDir { task: owner.task.clone(), alloc_dir: from.dir.alloc_dir.clone() },
        owner,
        identity: IdentityNames::named(options.identity.as_deref()).0,
        auth_method: options.auth_method.as_deref().map(Into::into),
        files: FilesSpec { readers, has_extra: !options.file.is_empty(), connect: false, proxy: false },
        splay: Duration::ZERO,
        logout_delay: options.logout_delay,
        task: kind,
        endpoint: None,
        outlasts_expiry: false,
    }
}

fn record(host: &Host, spec: TokenSpec, services: Vec<Registration>) -> TokenRecord {
    TokenRecord {
        boot: host.boot.clone(),
        delivery: DeliveryState::new(services, spec.endpoint.is_some()),
        spec: Arc::new(spec),
        close_at: None,
        spare_jwt: None,
    }
}
