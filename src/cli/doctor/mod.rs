//! `doctor`: from a symptom to its cause. Each line says ok, or what to do.

mod acls;
mod chain;
mod client;
mod consul;
mod findings;
mod fleet;
mod job;
mod logins;
mod native;
mod node;
mod restarts;
mod selector;
mod setting;
mod start;
mod traps;
mod usage;

use std::path::Path;

use anyhow::{Result, ensure};

use self::acls::Acls;
use self::client::Client;
use self::findings::Findings;
use super::clients::Clients;
use super::output::Format;
use crate::nomad::{Group, JobFile, Nomad};

#[derive(clap::Args)]
pub struct DoctorArgs {
    /// An allocation's ID or the beginning of it, or a job file ("-" for standard input)
    #[arg(value_name = "ALLOC|FILE")]
    subject: Option<String>,
    /// Only this task's login is tried [default: all]
    task: Option<String>,
    /// Check all nodes, running jobs and services, from any machine with read tokens
    #[arg(long, conflicts_with = "subject")]
    cluster: bool,
    /// A variable of the job file
    #[arg(long, value_name = "KEY=VALUE")]
    var: Vec<String>,
    /// A file of such variables
    #[arg(long, value_name = "FILE")]
    var_file: Vec<String>,
}

pub async fn doctor(state_dir: &Path, args: DoctorArgs, format: Format) -> Result<bool> {
    let nomad = Nomad::from_environment()?;
    if args.cluster {
        return fleet::doctor(&nomad, state_dir, format).await;
    }
    let is_id = |text: &str| text.len() >= 2 && text.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let mut alloc = None;
    let mut file = None;
    match args.subject.as_deref().map(str::trim) {
        Some(id) if is_id(id) && !Path::new(id).is_file() => {
            alloc = Some(nomad.allocation(&id.to_lowercase()).await?);
        }
        Some(path) => {
            let mut flags: Vec<_> = args.var.iter().map(|var| format!("-var={var}")).collect();
            flags.extend(args.var_file.iter().map(|file| format!("-var-file={file}")));
            file = Some(JobFile::read(path, &flags)?);
        }
        None => {}
    }
    let mut findings = Findings::new(format);
    let agent = nomad.agent().await;
    if let Some(file) = &mut file {
        job::complete(&mut findings, &nomad, agent.as_ref().ok(), file).await;
    }
    let job = file.as_ref().map(|file| &file.job).or(alloc.as_ref().and_then(|alloc| alloc.job.as_ref()));
    let mut groups: Vec<&Group> = job.iter().flat_map(|job| &job.task_groups).collect();
    if let Some(alloc) = &alloc {
        groups.retain(|group| group.name == alloc.task_group);
    }
    let tasks = || groups.iter().flat_map(|group| &group.tasks);
    let wanted_task = args.task.as_deref().map(str::trim);
    ensure!(
        wanted_task.is_none_or(|wanted| tasks().any(|task| task.name == wanted)),
        "there is no such task; name one of: {}",
        Vec::from_iter(tasks().map(|task| &*task.name)).join(", ")
    );

    let clients = Clients::new(state_dir).await?;
    // A job file is often checked far from any node, and a job without keeper needs no plugin.
    let needs_plugin = file.is_none() && (job.is_none() || tasks().any(usage::is_ours));
    node::check(&mut findings, &clients.plugin, &agent, needs_plugin);
    if job.is_none()
        && let Ok(status) = &clients.plugin
    {
        node::check_tokens(&mut findings, status);
    }
    if file.is_none()
        && let Ok(status) = &clients.plugin
    {
        let alloc_id = alloc.as_ref().map(|alloc| &*alloc.id);
        node::check_secrets(&mut findings, status, alloc_id);
        node::check_relay(&mut findings, status, agent.as_ref().ok(), alloc_id);
    }
    let Some(job) = job else {
        consul::check(&mut findings, &clients, [clients.consul.auth_method()].into()).await;
        return findings.finish();
    };

    let client =
        Client::find(&mut findings, &nomad, agent.as_ref().ok(), state_dir, job, alloc.as_ref()).await;
    let kept: Vec<_> = groups.iter().flat_map(|group| usage::kept_tokens(group)).collect();
    let plugins_method = client.plugin.as_ref().map(|plugin| &*plugin.options.consul.auth_method);
    let methods = kept.iter().filter_map(|token| token.auth_method().or(plugins_method)).collect();
    let datacenter = consul::check(&mut findings, &clients, methods).await;
    let acls = Acls::ask(&mut findings, &clients, datacenter).await;
    let checks = job::Checks { job, client: &client, datacenter, acls: acls.as_ref() };
    for group in &groups {
        checks.check_group(&mut findings, group);
    }
    if file.is_some() {
        checks.check_starts(&mut findings).await;
    }
    if let Some(alloc) = &alloc {
        let is_wanted = |name: &str| wanted_task.is_none_or(|wanted| wanted == name);
        for task in tasks().filter(|task| is_wanted(&task.name)) {
            let token = kept.iter().find(|token| token.task.name == task.name);
            chain::check(&mut findings, &clients.consul, agent.as_ref().ok(), alloc, &task.name, token)
                .await?;
        }
    }
    findings.finish()
}
