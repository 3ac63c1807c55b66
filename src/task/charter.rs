//! Everything that keeping one task's token takes. It is stored with the ledger, so the token can be
//! kept, and cleaned up, with no help from Nomad.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::services::services;
use super::spec::{Spec, run_key};
use crate::config::{ChangeMode, ScriptOptions, TokenOptions};
use crate::consul::{Owner, Service, Token};
use crate::identity::Policy;
use crate::sandbox::User;
use crate::supervisor::{KillPolicy, Notice, Variables};
use crate::task_dir::{Files, IdentityNames, Readers, SI_TOKEN, TOKEN_VARIABLES, TaskDir};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Charter {
    pub owner: Owner,
    pub dir: TaskDir,
    pub identity: IdentityNames,
    pub auth_method: Option<String>,
    pub files: Files,
    pub services: Vec<Service>,
    pub policy: Policy,
    pub recipient: Recipient,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Recipient {
    Process {
        run: String,
        change: Change,
        sets_variables: bool,
    },
    /// Nomad gives the notice, when the task's template renders anew.
    Served {
        companion: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Notice(Notice),
    Script(ScriptOptions),
    Noop,
}

impl Charter {
    pub fn for_process(spec: &Spec, options: &TokenOptions, user: &User, is_proxy: bool) -> Result<Self> {
        let restart =
            Notice::Restart(KillPolicy { signal: options.kill_signal, timeout: options.kill_timeout });
        let change = match (options.change_mode, options.change_signal, &options.change_script) {
            // Envoy reads its token once.
            _ if is_proxy => Change::Notice(restart),
            (ChangeMode::Restart, ..) => Change::Notice(restart),
            (ChangeMode::Signal, Some(signal), _) => Change::Notice(Notice::Signal(signal)),
            (ChangeMode::Script, _, Some(script)) => Change::Script(script.clone()),
            _ => Change::Noop,
        };
        let recipient =
            Recipient::Process { run: run_key(&spec.id), change, sets_variables: options.sets_variables() };
        let mut charter = Self::new(
            spec,
            &spec.dir.task,
            options,
            Readers::User { uid: user.uid, gid: user.gid },
            recipient,
        );
        charter.files.proxy = is_proxy;
        charter.files.connect = is_proxy || options.connect || spec.dir.has(SI_TOKEN);
        charter.services = services(spec, &options.service)?;
        charter.policy.has_services = !charter.services.is_empty();
        charter.policy.splay = options.splay();
        Ok(charter)
    }

    pub fn for_served(companion: &Spec, task: &str, options: &TokenOptions) -> Self {
        let readers =
            Readers::OfJwt { uid: options.uid, gid: options.gid, mode: options.perms.map(|perms| perms.0) };
        Self::new(
            companion,
            task,
            options,
            readers,
            Recipient::Served { companion: companion.dir.task.clone() },
        )
    }

    fn new(spec: &Spec, task: &str, options: &TokenOptions, readers: Readers, recipient: Recipient) -> Self {
        Self {
            owner: Owner { task: task.into(), ..spec.owner.clone() },
            dir: TaskDir { task: task.into(), alloc_dir: spec.dir.alloc_dir.clone() },
            identity: IdentityNames::named(options.identity.as_deref()),
            auth_method: options.auth_method.as_deref().map(Into::into),
            files: Files { readers, extra: options.file.clone(), connect: false, proxy: false },
            services: Vec::new(),
            policy: Policy { splay: Duration::ZERO, logout_delay: options.logout_delay, has_services: false },
            recipient,
        }
    }

    pub fn is_served(&self) -> bool {
        matches!(self.recipient, Recipient::Served { .. })
    }

    /// What the task's processes get in their environment with this token.
    pub fn variables(&self, token: &Token) -> Variables {
        let is_wanted = matches!(self.recipient, Recipient::Process { sets_variables: true, .. });
        TOKEN_VARIABLES
            .into_iter()
            .filter(|_| is_wanted)
            .map(|name| (name.into(), token.secret.expose().into()))
            .collect()
    }
}
