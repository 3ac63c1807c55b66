//! Whether the plugin is installed and loaded here, and what the kernel lets it enforce.

use std::path::Path;

use anyhow::Result;

use super::findings::Findings;
use crate::BINARY;
use crate::cli::output::short;
use crate::daemon::NodeStatus;
use crate::nomad::AgentInfo;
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
            let message = match agent {
                Ok(agent) if agent.node_id().is_some() => missing_plugin_advice(&agent.plugin_dir(), error),
                _ => format!("{error:#}"),
            };
            return findings.fail("plugin", message);
        }
    };
    let mut problems = status.refused.clone();
    problems.extend(status.state_dir_fault.iter().chain(&status.upgrade_refused).cloned());
    if !status.has_agent {
        problems.push("the daemon runs, but no Nomad agent is connected to it; start the agent".into());
    }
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

fn missing_plugin_advice(plugin_dir: &Path, error: &anyhow::Error) -> String {
    if let Ok(false) = plugin_dir.join(BINARY).try_exists() {
        format!("it is not installed: run `{BINARY} install --plugin-dir {}`", plugin_dir.display())
    } else {
        format!(
            "{error:#}. If the agent has not loaded it, add plugin \"{BINARY}\" {{}} and restart the agent"
        )
    }
}

/// Names each task, of one allocation or of all, whose token is not kept in memory.
pub fn check_secrets(findings: &mut Findings, status: &NodeStatus, alloc_id: Option<&str>) {
    for token in status.tokens.iter().filter(|token| alloc_id.is_none_or(|id| token.owner.alloc_id == id)) {
        if let Some(advice) = &token.secrets_on_disk {
            let task = format!("{}/{}", short(&token.owner.alloc_id), token.owner.task);
            findings.fail("secrets", format!("the token of {task} is on disk: {advice}"));
        }
    }
}

pub fn check_tokens(findings: &mut Findings, status: &NodeStatus) {
    let degraded: Vec<_> = status.tokens.iter().filter(|token| token.fault.is_some()).collect();
    let Some(first) = degraded.first() else { return findings.ok("tokens", "none is degraded") };
    let alloc = short(&first.owner.alloc_id);
    findings
        .fail("tokens", format!("{} are degraded; run `{BINARY} doctor {alloc}` for one", degraded.len()));
}
