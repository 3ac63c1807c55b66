//! The services in Consul's catalog that belong to an allocation: Nomad's and keeper's own.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Result, ensure};
use reqwest::Method;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::consul::Agent;
use crate::nomad::Node;
use crate::secret::Secret;

/// How the ids of Nomad's services and of ours begin. The allocation's id follows.
const SERVICE_PREFIXES: [&str; 2] = ["_nomad-task-", "keeper-"];
const ID_LENGTH: usize = 36;

#[derive(Serialize)]
pub struct Entry {
    pub id: String,
    pub alloc_id: String,
    /// Consul's name for it.
    pub node: String,
    #[serde(skip)]
    address: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedNode {
    node: String,
    address: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NodeServices {
    services: Option<BTreeMap<String, IgnoredAny>>,
}

/// It takes one request for each of Consul's nodes.
pub async fn read(agent: &Agent, token: Option<&Secret>) -> Result<Vec<Entry>> {
    let nodes: Vec<ListedNode> =
        agent.operate(Method::GET, &["catalog", "nodes"], token, agent.scope()).await?;
    let (mut entries, mut sees_consul) = (Vec::new(), false);
    for ListedNode { node, address } in nodes {
        let listed: Option<NodeServices> =
            agent.operate(Method::GET, &["catalog", "node", &node], token, agent.scope()).await?;
        for id in listed.and_then(|listed| listed.services).unwrap_or_default().into_keys() {
            sees_consul |= id == "consul";
            if let Some(alloc_id) = allocation_of(&id).map(Into::into) {
                entries.push(Entry { id, alloc_id, node: node.clone(), address: address.clone() });
            }
        }
    }
    // Consul leaves out what the token may not read, and every catalog has Consul's own service.
    ensure!(sees_consul, "CONSUL_HTTP_TOKEN needs node:read and service:read on all");
    Ok(entries)
}

fn allocation_of(service_id: &str) -> Option<&str> {
    let id = SERVICE_PREFIXES.iter().find_map(|prefix| service_id.strip_prefix(prefix))?.get(..ID_LENGTH)?;
    id.chars().all(|c| c.is_ascii_hexdigit() || c == '-').then_some(id)
}

/// The names and addresses of a Nomad cluster's ready clients. An entry on another host may be another cluster's,
/// and so may one on a host that is down here: its name or address can have passed to that cluster.
pub struct Hosts<'a>(HashSet<&'a str>);

impl<'a> Hosts<'a> {
    pub fn of(nodes: &'a [Node]) -> Self {
        let ready = nodes.iter().filter(|node| node.is_ready());
        Self(ready.flat_map(|node| [&*node.name, &*node.address]).collect())
    }

    pub fn have(&self, entry: &Entry) -> bool {
        self.0.contains(&*entry.node) || self.0.contains(&*entry.address)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_host_that_is_down_may_have_joined_another_cluster() {
        let entry =
            Entry { id: "s".into(), alloc_id: "a".into(), node: "n".into(), address: "10.0.0.1".into() };
        for (status, is_ours) in [("ready", true), ("down", false), ("disconnected", false)] {
            let node = json!({
                "ID": "1", "Name": "other", "Address": "10.0.0.1", "Datacenter": "dc1", "NodePool": "default",
                "Status": status, "Version": "1.11.3",
            });
            assert_eq!(Hosts::of(&[Node::deserialize(node).unwrap()]).have(&entry), is_ours, "{status}");
        }
    }
}
