//! What goes wrong with the tokens that Nomad itself gets, and what the relay mends of that.

use serde_json::Value as Json;

use super::consul::Datacenter;
use super::findings::Findings;
use super::usage::kept_tokens;
use crate::DRIVER;
use crate::cli::clients::Clients;
use crate::fault::Cause;
use crate::nomad::{AgentInfo, Allocation, Group, Node, Nomad, Service, Task};

type Version = [u32; 3];

const OWN_TOKENS_SINCE: Version = [1, 8, 0];
const SAFE_DEREGISTRATION_SINCE: Version = [1, 9, 1];
/// From here on it is a `consul` block, and no longer a template, that makes Nomad log a task in.
const TEMPLATES_NEED_NO_LOGIN_SINCE: Version = [1, 10, 0];

/// What could be found out.
#[derive(Default)]
pub struct Cluster {
    oldest_client: Option<Version>,
    client_lacks_token: bool,
    uses_relay: bool,
    relay_has_primary: bool,
    adds_task_identity: bool,
    adds_service_identity: bool,
    expiring: ExpiringMethods,
}

/// The auth methods that Nomad itself logs in to, if their tokens expire.
#[derive(Clone, Default)]
pub struct ExpiringMethods {
    for_tasks: Option<String>,
    for_services: Option<String>,
}

impl ExpiringMethods {
    pub async fn ask(findings: &mut Findings, agent: Option<&AgentInfo>, clients: &Clients) -> Self {
        let mut expiring = Self::default();
        let Some(agent) = agent else {
            findings.skip("auth method", "to look for a MaxTokenTTL, NOMAD_TOKEN needs agent:read");
            return expiring;
        };
        for (name, found) in [
            (agent.task_auth_method(), &mut expiring.for_tasks),
            (agent.service_auth_method(), &mut expiring.for_services),
        ] {
            let path = ["acl", "auth-method", name];
            match clients.consul.local().agent.get::<Json>(&path, clients.operator_token.as_ref()).await {
                Ok(method) if matches!(method["MaxTokenTTL"].as_str(), None | Some("" | "0s")) => {}
                Ok(_) => *found = Some(name.into()),
                // There is no such method, or this datacenter can have none.
                Err(fault) if matches!(fault.cause, Cause::BadRequest | Cause::Replication) => {}
                Err(fault) => {
                    let reason = format!(
                        "to look for MaxTokenTTL on {name:?}, set CONSUL_HTTP_TOKEN to one with acl:read: {fault}"
                    );
                    findings.skip("auth method", reason);
                    break;
                }
            }
        }
        expiring
    }
}

impl Cluster {
    pub async fn ask(
        findings: &mut Findings,
        nomad: &Nomad,
        agent: Option<&AgentInfo>,
        alloc: Option<&Allocation>,
        clients: &Clients,
    ) -> Self {
        let Some(agent) = agent else {
            findings.skip("nomad", "without the agent, the faults of Nomad's own tokens are not looked for");
            return Self::default();
        };
        let mut nodes = match nomad.nodes().await {
            Ok(nodes) => nodes,
            Err(error) => {
                findings.skip("nomad", error);
                Vec::new()
            }
        };
        match alloc {
            Some(alloc) => nodes.retain(|node| node.id == alloc.node_id),
            None => nodes.retain(|node| node.status != "down"),
        }
        if agent.node_id().is_none() {
            findings.skip(
                "nomad",
                "this agent is no client, so whether clients have a Consul token is not checked",
            );
        }
        let status = clients.plugin.as_ref().ok();
        let relay = status.and_then(|status| status.relay.as_ref());
        let uses_relay = relay.is_some_and(|socket| agent.reaches_consul_at(socket));
        // Only the servers' config has the identities, and without them the relay would have no work.
        let adds_task_identity = uses_relay || agent.adds_task_identity();
        let adds_service_identity = uses_relay || agent.adds_service_identity();
        if alloc.is_none() && !agent.is_server() && !adds_task_identity && !adds_service_identity {
            findings.skip(
                "nomad",
                "this agent is no server, so the identities that servers add to the job are not known. Run this \
                 again with NOMAD_ADDR at a server",
            );
        }
        Self {
            uses_relay,
            relay_has_primary: uses_relay && status.is_some_and(|status| status.consul.primary.is_some()),
            oldest_client: nodes.iter().filter_map(|node| version(&node.version)).min(),
            client_lacks_token: agent.node_id().is_some() && !agent.has_consul_token(),
            adds_task_identity,
            adds_service_identity,
            expiring: ExpiringMethods::ask(findings, Some(agent), clients).await,
        }
    }

    /// For a job as the servers have stored it, with all its identities.
    pub fn of_node(node: &Node, expiring: &ExpiringMethods) -> Self {
        Self {
            oldest_client: version(&node.version),
            uses_relay: node.has_relay(),
            expiring: expiring.clone(),
            ..Self::default()
        }
    }

    fn predates(&self, release: Version) -> bool {
        self.oldest_client.is_some_and(|oldest| oldest < release)
    }

    fn logs_in_task(&self, group: &Group, task: &Task) -> bool {
        let is_implied = if self.predates(TEMPLATES_NEED_NO_LOGIN_SINCE) {
            !task.templates.is_empty()
        } else {
            task.consul.is_some() || group.consul.is_some()
        };
        (self.adds_task_identity && is_implied)
            || task.identities.iter().any(|one| one.name == "consul_default")
    }

    fn logs_in_service(&self, service: &Service) -> bool {
        service.provider != "nomad" && (self.adds_service_identity || service.identity.is_some())
    }
}

pub fn version(text: &str) -> Option<Version> {
    let mut numbers = text.split(['.', '-', '+']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// Pure.
pub fn find(group: &Group, cluster: &Cluster, datacenter: Datacenter) -> Vec<String> {
    let mut problems = Vec::new();
    let tasks: Vec<_> = group.tasks.iter().filter(|task| cluster.logs_in_task(group, task)).collect();
    let services: Vec<_> = group.all_services().filter(|service| cluster.logs_in_service(service)).collect();
    let kept: Vec<_> = kept_tokens(group).map(|kept| &kept.task.name).collect();
    let unkept: Vec<_> = tasks.iter().filter(|task| !kept.contains(&&task.name)).collect();

    if tasks.len() > 1 && !unkept.is_empty() && cluster.predates(OWN_TOKENS_SINCE) {
        problems.push(format!(
            "Nomad before 1.8.0 gives all of {:?} the token of one of them. Upgrade Nomad, or serve them with a keeper companion",
            Vec::from_iter(tasks.iter().map(|task| &task.name))
        ));
    }
    for task in unkept {
        let mut identities = task.identities.iter().filter(|one| one.name == "consul_default" && one.ttl > 0);
        if let Some(identity) = identities.find(|one| one.disturbs_task()) {
            problems.push(format!(
                "task {:?} gets a {} at each JWT renewal, though Nomad never gives it another Consul token, even for a \
                 dead one. Remove the identity's change_mode, and {}",
                task.name,
                identity.change_mode,
                if cluster.uses_relay { "read the key _keeper/token in a template" } else { "serve the task with a keeper companion" }
            ));
        }
    }
    for service in group.all_services() {
        let connect = &service.connect;
        let has_proxy = connect["SidecarService"].is_object() || connect["Gateway"].is_object();
        if cluster.client_lacks_token && has_proxy && connect["SidecarTask"]["Driver"] != DRIVER {
            problems.push(format!(
                "the proxy of service {:?} would start with an empty x-consul-token, as the Nomad client has no Consul token. \
                 Set consul.token in the client's configuration{}",
                service.name,
                if cluster.uses_relay { " to \"keeper\", which the relay removes" } else { ", or run the sidecar_task on the keeper driver" }
            ));
        }
    }
    let has_logins = !tasks.is_empty() || !services.is_empty();
    if datacenter == Datacenter::LacksReplication && has_logins && !cluster.relay_has_primary {
        problems.push(
            "Nomad's own login fails with a 500 in this datacenter, before any driver is called. Set \
             acl.enable_token_replication and a replication token on its Consul servers, or use keeper's relay \
             with the plugin's `primary` option"
                .into(),
        );
    }
    // The relay keeps Nomad's tokens alive, and deregisters with a live one.
    if cluster.uses_relay {
        return problems;
    }
    if let Some(service) = services.first()
        && cluster.predates(SAFE_DEREGISTRATION_SINCE)
    {
        problems.push(format!(
            "Nomad before 1.9.1 deregisters service {:?} with a token that may be gone by then, which leaves it in the \
             catalog and blocks the node's other services. Turn on keeper's relay",
            service.name
        ));
    }
    let expiring_method = match (&cluster.expiring.for_tasks, &cluster.expiring.for_services) {
        (Some(method), _) if !tasks.is_empty() => Some(method),
        (_, Some(method)) if !services.is_empty() => Some(method),
        _ => None,
    };
    if let Some(method) = expiring_method {
        problems.push(format!(
            "auth method {method:?} has a MaxTokenTTL, but Nomad logs in to it and never renews its tokens. Remove it there, \
             or turn on keeper's relay"
        ));
    }
    problems
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(version("1.9.7+ent") < version("1.10.0-beta.1") && version("1.9.7+ent") == Some([1, 9, 7]));
        assert_eq!(version("unknown"), None);
    }
}
