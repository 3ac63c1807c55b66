//! What `status` and `doctor` learn from the daemon. None of it holds a secret.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::parts::Daemon;
use crate::config::ConsulOptions;
use crate::consul::{self, Health};
use crate::credential::TokenStatus;
use crate::sandbox::Isolation;
use crate::state::RELAY_HTTP_SOCKET;
use crate::task::OtherTask;

#[derive(Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    /// The daemon outlives the agent, so an answer does not show that there is one.
    pub has_agent: bool,
    /// The relay's HTTP socket, if the relay is on.
    pub relay: Option<PathBuf>,
    pub sandbox: Isolation,
    pub sandbox_enforces: Vec<String>,
    /// How the daemon reaches Consul, so that `doctor` can take the same way. The password is left out.
    pub consul: ConsulOptions,
    pub consul_fault: Option<String>,
    pub state_dir_fault: Option<String>,
    pub upgrade_refused: Option<String>,
    pub tokens: Vec<TokenStatus>,
    /// Running tasks for which no token is kept, companions among them.
    pub other_tasks: Vec<OtherTask>,
    /// Records that could not be read.
    pub refused: Vec<String>,
}

impl NodeStatus {
    pub(super) async fn of(daemon: &Daemon) -> Result<Self> {
        let state_dir_fault = daemon.state_dir_fault().await;
        let (host, sandbox) = (&daemon.host, Isolation::of(&daemon.host.options));
        let mut tokens = Vec::from_iter(daemon.kept_tokens().iter().map(|token| token.status()));
        tokens.sort_by(|a, b| a.owner.cmp(&b.owner));
        Ok(Self {
            version: daemon.version.into(),
            has_agent: daemon.plugin.borrow().is_some(),
            relay: host.options.relay.then(|| host.state_dir.join(RELAY_HTTP_SOCKET)),
            sandbox,
            sandbox_enforces: sandbox.enforced().into_iter().map(Into::into).collect(),
            consul: ConsulOptions {
                auth: None,
                ..consul::complete(&host.options.consul, crate::env::variable)?
            },
            consul_fault: match &*host.consul.local().health().borrow() {
                Health::Unreachable(fault) => Some(fault.to_string()),
                Health::Reachable | Health::Unknown => None,
            },
            state_dir_fault,
            upgrade_refused: daemon.upgrade_refused.lock().clone(),
            tokens,
            other_tasks: daemon.node.other_tasks(),
            refused: daemon.node.refused_records(),
        })
    }
}
