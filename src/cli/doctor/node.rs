//! Whether the plugin is installed and loaded here, and what the kernel lets it enforce.

use std::path::Path;

use anyhow::{Result, anyhow};

use super::findings::Findings;
use crate::BINARY;
use crate::cli::output::short;
use crate::credential::{Condition, LONG_TTL_ADVICE, SHORT_JWT_LIFE};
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
        let cause = anyhow!("the daemon runs, but no Nomad agent is connected to it");
        problems.push(match agent {
            Ok(agent) if agent.node_id().is_some() => missing_plugin_advice(&agent.plugin_dir(), &cause),
            _ => format!("{cause}; start the agent"),
        });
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

/// Whether Nomad uses the relay, and whether the JWTs of one allocation, or of all, last long enough.
pub fn check_relay(
    findings: &mut Findings,
    status: &NodeStatus,
    agent: Option<&AgentInfo>,
    alloc_id: Option<&str>,
) {
    let Some(socket) = &status.relay else { return };
    match agent.filter(|agent| agent.node_id().is_some()) {
        Some(agent) if agent.consul_socket() == Some(socket) => match &agent.consul_tls_options()[..] {
            [] => findings.ok("relay", "Nomad reaches Consul through it"),
            options => findings.fail("relay", tls_advice(options)),
        },
        Some(_) => findings.fail(
            "relay",
            format!(
                "it is on, but Nomad does not use it. Set in Nomad's own consul block:\naddress      = \"unix://{}\"\n\
                 grpc_address = \"unix://{}\"",
                socket.display(),
                socket.with_file_name("grpc.sock").display()
            ),
        ),
        None => findings.skip("relay", "to check that Nomad uses it, point NOMAD_ADDR at this node's agent"),
    }
    let mut short_lived = status.tokens.iter().filter(|token| {
        let is_short = token.jwt_expires_in_seconds.is_some_and(|seconds| seconds < SHORT_JWT_LIFE.as_secs());
        is_short && token.state != Condition::Cleanup && alloc_id.is_none_or(|id| token.owner.alloc_id == id)
    });
    if let Some(first) = short_lived.next() {
        let (count, job) = (1 + short_lived.count(), &first.owner.job);
        let message = format!(
            "the JWTs of {count} tokens, of job {job:?} for one, last less than a month, and no token is replaced after that"
        );
        findings.fail("relay", format!("{message}. {LONG_TTL_ADVICE}"));
    }
}

pub fn tls_advice(options: &[&str]) -> String {
    format!(
        "Nomad would speak TLS to the relay, which has none. Move {} from Nomad's own consul block to the plugin's",
        options.join(" and ")
    )
}

pub fn check_tokens(findings: &mut Findings, status: &NodeStatus) {
    let degraded: Vec<_> = status.tokens.iter().filter(|token| token.fault.is_some()).collect();
    let Some(first) = degraded.first() else { return findings.ok("tokens", "none is degraded") };
    let alloc = short(&first.owner.alloc_id);
    findings
        .fail("tokens", format!("{} are degraded; run `{BINARY} doctor {alloc}` for one", degraded.len()));
}
