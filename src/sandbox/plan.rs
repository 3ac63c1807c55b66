//! Deciding what a task gets. Root, capabilities and host paths are the operator's to grant.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::view::{Dns, TASK_DIR, View, Volume};
use super::{Cgroup, User};
use crate::config::{Capability, PluginOptions, TaskOptions};
use crate::sys;

/// How much this agent confines its tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    /// A root of its own, PID and IPC namespaces, and Landlock.
    Full,
    /// All that an agent that is not root can do.
    Landlock,
    Off,
}

impl Isolation {
    pub fn of(options: &PluginOptions) -> Self {
        match (options.sandbox, rustix::process::geteuid().is_root()) {
            (false, _) => Self::Off,
            (true, false) => Self::Landlock,
            (true, true) => Self::Full,
        }
    }

    /// Fails if this kernel cannot give it.
    pub fn check(self) -> Result<()> {
        ensure!(
            self == Self::Off || sys::landlock_abi().is_some(),
            "the sandbox needs Landlock: boot Linux 5.13 or later with landlock in its lsm= list, or set the plugin's \
             sandbox = false"
        );
        Ok(())
    }

    /// What a task is kept from on this node, in words for the operator.
    pub fn enforced(self) -> Vec<&'static str> {
        let abi = sys::landlock_abi().unwrap_or(0);
        let (is_root, is_full) = (rustix::process::geteuid().is_root(), self == Self::Full);
        let from_abi = |needed| self != Self::Off && (is_full || abi >= needed);
        let protections = [
            ("user", is_root),
            ("files", from_abi(1)),
            ("signals", from_abi(6)),
            ("sockets", from_abi(9)),
            ("pid", is_full),
            ("ipc", is_full),
            ("limits", is_root && Cgroup::version().is_some()),
        ];
        protections
            .into_iter()
            .filter(|(_, holds)| *holds && self.check().is_ok())
            .map(|(name, _)| name)
            .collect()
    }
}

/// What a job and Nomad ask for.
pub struct SandboxRequest<'a> {
    pub options: &'a TaskOptions,
    pub task_dir: &'a Path,
    pub user: User,
    pub cgroup: Option<Cgroup>,
    pub network: Option<PathBuf>,
    pub dns: Option<&'a Dns>,
    pub volumes: &'a [Volume],
}

#[derive(Serialize, Deserialize)]
pub struct Plan {
    pub isolation: Isolation,
    pub user: User,
    pub cgroup: Option<Cgroup>,
    /// The task's directory, as the task sees it.
    pub home: PathBuf,
    pub(super) view: View,
    pub(super) work_dir: PathBuf,
    pub(super) network: Option<PathBuf>,
    pub(super) capabilities: u64,
    pub(super) oom_score_adj: i32,
}

impl Plan {
    pub fn new(request: SandboxRequest, grants: &PluginOptions, state_dir: &Path) -> Result<Self> {
        let (isolation, options) = (Isolation::of(grants), request.options);
        isolation.check()?;
        ensure!(
            isolation != Isolation::Full || !options.wants_host_namespace(),
            "a sandboxed task has its own PID and IPC namespaces: remove pid_mode and ipc_mode, or set the plugin's \
             sandbox = false"
        );
        ensure!(
            isolation != Isolation::Full || request.cgroup.is_some(),
            "Nomad made no cgroup for this task, so its limits would not hold: give the agent all cgroup controllers, or \
             set the plugin's sandbox = false"
        );
        let view = View::new(isolation, &request, grants, state_dir)?;
        let home = if isolation == Isolation::Full { Path::new(TASK_DIR) } else { request.task_dir };
        Ok(Self {
            isolation,
            view,
            home: home.into(),
            work_dir: options.work_dir.clone().unwrap_or_else(|| ".".into()),
            capabilities: capabilities(options, &grants.allow_caps)?.bits(),
            oom_score_adj: options.oom_score_adj,
            user: request.user,
            cgroup: request.cgroup,
            network: request.network,
        })
    }
}

fn capabilities(options: &TaskOptions, allowed: &[Capability]) -> Result<CapabilitySet> {
    let union = |list: &[Capability]| list.iter().map(|one| one.0).collect::<CapabilitySet>();
    // As on Nomad's own drivers, "all" is all that the operator allows, and dropping it leaves what is named.
    let (all, named): (Vec<_>, Vec<_>) = options.cap_add.iter().partition(|one| one.0.iter().count() > 1);
    let from_all =
        if all.is_empty() { CapabilitySet::empty() } else { union(allowed) - union(&options.cap_drop) };
    if let Some((name, _)) = (union(&named) - union(allowed)).iter_names().next() {
        bail!("cap_add needs the operator's grant: add {:?} to the plugin's allow_caps", name.to_lowercase());
    }
    let wanted = union(&named) | from_all;
    ensure!(
        wanted.is_empty() || rustix::process::geteuid().is_root(),
        "cap_add needs an agent that runs as root"
    );
    Ok(wanted)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Value;

    #[test]
    fn a_job_gets_no_capability_that_the_operator_has_not_allowed() {
        let ask = |config| {
            capabilities(&TaskOptions::decode(&config).unwrap(), &[]).map_err(|error| error.to_string())
        };
        assert_eq!(ask(json!({"cap_add": ["ALL"]})), Ok(CapabilitySet::empty()));
        assert!(
            ask(json!({"cap_add": ["CAP_SYS_ADMIN"]}))
                .unwrap_err()
                .contains("add \"sys_admin\" to the plugin's allow_caps")
        );
    }
}
