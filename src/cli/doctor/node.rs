//! Whether the plugin is installed and loaded here, and what the kernel lets it enforce.

use anyhow::Result;

use super::findings::Findings;
use crate::cli::output::short;
use crate::nomad::AgentInfo;
use crate::plugin::{BINARY, NodeStatus};
use crate::sandbox::Isolation;

pub fn check(
    findings: &mut Findings,
    plugin: &Result<NodeStatus>,
    agent: &Result<AgentInfo>,
    needs_plugin: bool,
) {
    if let Err(error) = agent {
        findings.skip("nomad", error);
    }
    let status = match plugin {
        Ok(status) => status,
        Err(_) if !needs_plugin => {
            return findings.skip("plugin", "none answers here, so no node is checked");
        }
        Err(error) => {
            let dir =
                agent.as_ref().ok().filter(|agent| agent.node_id().is_some()).map(AgentInfo::plugin_dir);
            return findings.fail("plugin", match dir {
                Some(dir) if matches!(dir.join(BINARY).try_exists(), Ok(false)) => {
                    format!("it is not installed: run `{BINARY} install --plugin-dir {}`", dir.display())
                }
                Some(_) => format!("{error:#}. If the agent has not loaded it, add plugin \"{BINARY}\" {{}} and restart the agent"),
                None => format!("{error:#}"),
            });
        }
    };
    let problems = status.upgrade_refused.iter().chain(&status.tasks.refused).cloned().collect();
    findings.all_clear_or("plugin", &format!("version {} is installed and loaded", status.version), problems);

    match (status.sandbox, status.sandbox.check()) {
        (Isolation::Off, _) => findings.ok("kernel", "the sandbox is switched off"),
        (_, Ok(())) => {
            findings.ok("kernel", format!("the sandbox enforces: {}", status.sandbox_enforces.join(", ")))
        }
        (_, Err(error)) if needs_plugin => {
            findings.fail("kernel", format!("{error:#}. Companions work without it"))
        }
        (_, Err(error)) => findings.skip("kernel", error),
    }
}

pub fn check_tokens(findings: &mut Findings, status: &NodeStatus) {
    let degraded: Vec<_> = status.tasks.tokens.iter().filter(|token| token.fault.is_some()).collect();
    let problem = degraded.first().map(|first| {
        format!(
            "{} are degraded; run `{BINARY} doctor {}` for one",
            degraded.len(),
            short(&first.owner.alloc_id)
        )
    });
    findings.all_clear_or("tokens", "none is degraded", problem.into_iter().collect());
}
