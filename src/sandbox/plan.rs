//! Deciding what a task gets. Root, capabilities and host paths are the operator's to grant.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::isolation::Isolation;
use super::program::ProgramPaths;
use super::request::SandboxRequest;
use super::task_links;
use super::user::User;
use super::view::{TASK_DIR, View};
use crate::config::{Capability, PluginOptions, TaskOptions};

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
        let isolation = Isolation::of(grants);
        let options = request.options;
        isolation.check()?;
        check_namespaces(options, isolation)?;
        ensure!(
            isolation != Isolation::Full || request.cgroup.is_some(),
            "Nomad made no cgroup for this task, so its limits would not hold: give the agent all cgroup controllers, or \
             set the plugin's sandbox = false"
        );
        let mut view = View::new(isolation, &request, grants, state_dir)?;
        if isolation == Isolation::Full {
            task_links::add_to(&mut view)?;
        }
        let home = if isolation == Isolation::Full { Path::new(TASK_DIR) } else { request.task_dir };
        let mut capabilities = capabilities(options, &grants.allow_caps)?;
        let is_root = rustix::process::geteuid().is_root();
        ensure!(capabilities.is_empty() || is_root, "cap_add needs an agent that runs as root");
        let is_dropped = options.cap_drop.iter().any(|one| one.0.contains(CapabilitySet::NET_BIND_SERVICE));
        if request.has_low_port && !is_dropped && is_root {
            capabilities |= CapabilitySet::NET_BIND_SERVICE;
        }
        Ok(Self {
            isolation,
            view,
            home: home.into(),
            work_dir: options.work_dir.clone().unwrap_or_else(|| ".".into()),
            capabilities: capabilities.bits(),
            oom_score_adj: options.oom_score_adj,
            user: request.user,
            cgroup: request.cgroup,
            network: request.network,
        })
    }
}

/// Those checks of [`Plan::new`] that need neither a task's directory nor the node's files.
pub fn check_grants(
    options: &TaskOptions,
    grants: &PluginOptions,
    isolation: Isolation,
) -> Result<ProgramPaths> {
    let mut view = View::of_grants(grants);
    if options.serve.is_empty() {
        check_namespaces(options, isolation)?;
        view.assume_unveiled(&options.unveil, isolation, grants)?;
        capabilities(options, &grants.allow_caps)?;
    }
    Ok(view.program_paths(isolation))
}

fn check_namespaces(options: &TaskOptions, isolation: Isolation) -> Result<()> {
    ensure!(
        isolation != Isolation::Full || !options.wants_host_namespace(),
        "a sandboxed task has its own PID and IPC namespaces: remove pid_mode and ipc_mode, or set the plugin's \
         sandbox = false"
    );
    Ok(())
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
    Ok(union(&named) | from_all)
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
