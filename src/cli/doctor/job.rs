//! One job, as the servers would store it, on a client that would run it.

use super::acls::Acls;
use super::client::Client;
use super::consul::Datacenter;
use super::findings::Findings;
use super::setting::{Setting, version};
use super::usage::{is_ours, kept_tokens};
use super::{logins, native, node, restarts, start, traps};
use crate::DRIVER;
use crate::consul::no_replication;
use crate::nomad::{AgentInfo, Group, Job, JobFile, Nomad, Planned};

/// Gives a job file the identities that the servers would add.
pub async fn complete(findings: &mut Findings, nomad: &Nomad, agent: Option<&AgentInfo>, file: &mut JobFile) {
    match (nomad.plan(file).await, agent) {
        (Ok(Planned::Accepted), _) => findings.ok("job", "Nomad's servers accept it"),
        (Ok(Planned::Refused(reason)), _) => findings.fail("job", format!("Nomad's servers refuse it: {reason}")),
        (Ok(Planned::Denied), Some(server)) if server.is_server() => add_identities_of(server, &mut file.job),
        (Ok(Planned::Denied), _) => findings.skip(
            "job",
            "the identities that servers add to it are not known, so Nomad's own logins are not checked. Give \
             NOMAD_TOKEN the right to plan it, or point NOMAD_ADDR at a server",
        ),
        (Err(error), _) => findings.skip("job", format!("Nomad's own logins are not checked: {error:#}")),
    }
}

/// For a token that may not plan: what this server's configuration would add.
fn add_identities_of(server: &AgentInfo, job: &mut Job) {
    let templates_log_in = version(server.version()) < Some([1, 10, 0]);
    for group in &mut job.task_groups {
        for task in group.tasks.iter_mut().filter(|task| task.nomads_identity().is_none()) {
            let has_consul_block = task.consul.is_some() || group.consul.is_some();
            let is_implied = if templates_log_in { !task.templates.is_empty() } else { has_consul_block };
            if is_implied {
                task.identities.extend(server.task_identity());
            }
        }
        let of_tasks = group.tasks.iter_mut().flat_map(|task| &mut task.services);
        for service in group.services.iter_mut().chain(of_tasks).filter(|service| service.identity.is_none())
        {
            service.identity = server.service_identity();
        }
    }
}

pub struct Checks<'a> {
    pub job: &'a Job,
    pub client: &'a Client,
    pub datacenter: Datacenter,
    pub acls: Option<&'a Acls>,
}

impl Checks<'_> {
    pub fn check_group(&self, findings: &mut Findings, group: &Group) {
        let setting = Setting::of_client(self.client, self.datacenter, self.acls);
        let mut problems = risks(self.job, group, &setting);
        // On the node itself, the trial login has said so.
        if setting.keepers_logins_fail && !self.client.is_here && kept_tokens(group).next().is_some() {
            problems.push(no_replication(None).message);
        }
        if setting.uses_relay == Some(true) {
            problems.extend(native::obstacles_to_relay(group));
        }
        findings.all_clear_or(
            &format!("group {}", group.name),
            "these checks found no fault in it",
            problems,
        );
        if let Some(acls) = self.acls {
            logins::check(findings, self.job, group, &setting, acls);
        }
    }

    /// For a job file. An allocation has been through the real thing.
    pub async fn check_starts(&self, findings: &mut Findings) {
        let uses_relay = Setting::of_client(self.client, self.datacenter, None).uses_relay == Some(true);
        let tls_options = self.client.agent.as_ref().map(AgentInfo::consul_tls_options).unwrap_or_default();
        if uses_relay && !tls_options.is_empty() {
            findings.fail("relay", node::tls_advice(&tls_options));
        }
        for group in &self.job.task_groups {
            for task in group.tasks.iter().filter(|task| is_ours(task)) {
                start::check(findings, group, task, self.client).await;
            }
            for service in group.all_services().filter(|one| one.connect["SidecarTask"]["Driver"] == DRIVER) {
                let subject = format!("proxy of service {}", service.name);
                findings.skip(&subject, "Nomad makes a task of it only in an allocation, so run this on one");
            }
        }
    }
}

/// Pure.
pub fn risks(job: &Job, group: &Group, setting: &Setting) -> Vec<String> {
    [traps::find(job, group), restarts::find(job, group, setting), native::find(group, setting)].concat()
}
