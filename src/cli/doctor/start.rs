//! Putting a task through the checks of its start, without starting it.

use std::path::Path;

use anyhow::Result;

use super::client::Client;
use super::findings::Findings;
use super::usage::typed_options;
use crate::config::{Role, TaskOptions};
use crate::nomad::{AgentInfo, Group, Task};
use crate::sandbox::{Isolation, Volume};
use crate::task::StartChecks;

/// The task's own directories, which exist only in an allocation.
const OWN_DIRS: [&str; 5] = ["/alloc", "/local", "/secrets", "/task", "/tmp"];

/// How far the checks went.
enum Checked {
    Options,
    Grants,
    Companion,
    AllButProgram,
    All,
}

pub async fn check(findings: &mut Findings, group: &Group, task: &Task, client: &Client) {
    let subject = &format!("start of task {}", task.name);
    match run(group, task, client).await {
        // What a variable stands for is known only in the allocation, so a refusal that quotes one may be wrong.
        Err(error) if format!("{error:#}").contains("${") => {
            findings.skip(subject, "not checked, as its options have variables");
        }
        Err(error) => findings.fail(subject, format!("it would be refused: {error:#}")),
        Ok(Checked::Options) => findings.skip(subject, "its options are sound, but the client's are not known"),
        Ok(Checked::Grants) => findings.skip(
            subject,
            "the client grants what it asks for. To check that its user, paths and program exist, run this on the client",
        ),
        Ok(Checked::Companion) => findings.ok(subject, "the client takes its options"),
        Ok(Checked::AllButProgram) => {
            findings.ok(subject, "this node takes its options and its user");
            findings.skip(subject, "its program is not checked, as only the allocation shows which file that is");
        }
        Ok(Checked::All) => findings.ok(subject, "this node takes its options, its user and its program"),
    }
}

async fn run(group: &Group, task: &Task, client: &Client) -> Result<Checked> {
    let options = typed_options(task)?;
    let role = options.role()?;
    for mount in &task.volume_mounts {
        Volume::check_mount(&mount.destination, &mount.selinux_label, &mount.propagation_mode)?;
    }
    let Some(plugin) = &client.plugin else { return Ok(Checked::Options) };
    let ports =
        group.networks.iter().flat_map(|network| network.dynamic_ports.iter().chain(&network.reserved_ports));
    let mut checks = StartChecks {
        options: &options,
        user: "",
        port_labels: ports.map(|port| &*port.label).collect(),
        program: None,
        grants: &plugin.options,
        isolation: plugin.isolation,
    };
    let Role::Process { command } = role else {
        return checks.run_anywhere().map(|()| Checked::Companion);
    };
    checks.user = &task.user;
    checks.program = is_hosts_program(command, task, &options, plugin.isolation).then_some(command);
    checks.run_anywhere()?;
    if !client.is_here {
        return Ok(Checked::Grants);
    }
    let allocations = client.agent.as_ref().map(AgentInfo::alloc_dir);
    checks.run_on_node(allocations.as_deref(), &plugin.options.state_dir()).await?;
    Ok(if checks.program.is_some() { Checked::All } else { Checked::AllButProgram })
}

/// Whether only a file of the host can be meant, and its mode decides who runs it.
fn is_hosts_program(command: &str, task: &Task, options: &TaskOptions, isolation: Isolation) -> bool {
    if command.contains("${") || !options.cap_add.is_empty() {
        return false;
    }
    let templates = task.templates.iter().map(|template| &template.dest_path);
    let mounts = task.volume_mounts.iter().map(|mount| &mount.destination);
    let artifacts = task.artifacts.iter().map(|artifact| &artifact.relative_dest);
    let mut destinations = templates.chain(mounts).chain(artifacts).map(|path| Path::new("/").join(path));
    let command = Path::new(command);
    if command.is_absolute() {
        // An artifact with no destination goes to `local/`.
        let is_brought = destinations.any(|path| path != Path::new("/") && command.starts_with(path));
        return !is_brought && !OWN_DIRS.iter().any(|dir| command.starts_with(dir));
    }
    let may_be_brought = !task.artifacts.is_empty()
        || task.dispatch_payload.is_some()
        || !task.volume_mounts.is_empty()
        || destinations.any(|path| path.ends_with(command));
    // With no root of its own, a task has the agent's `PATH`.
    let has_usual_path = isolation == Isolation::Full && !task.env.contains_key("PATH");
    command.components().count() == 1 && !may_be_brought && has_usual_path
}
