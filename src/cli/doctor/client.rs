//! The Nomad client that a job is judged on: this machine if it is one, or else one that could run the job.

use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::Result;
use wildmatch::WildMatch;

use super::findings::Findings;
use super::usage::is_ours;
use crate::cli::output::short;
use crate::cli::typed::as_nomad_sends;
use crate::config::{self, PluginOptions, Value};
use crate::daemon::ask_trial;
use crate::nomad::{AgentInfo, Allocation, Job, Node, Nomad};
use crate::sandbox::Isolation;

/// What is `None` could not be found out.
#[derive(Default)]
pub struct Client {
    /// The Nomad releases of all clients that could run the job.
    pub versions: Vec<String>,
    pub agent: Option<AgentInfo>,
    pub plugin: Option<Plugin>,
    /// It is this machine, so its accounts and files can be looked at.
    pub is_here: bool,
}

pub struct Plugin {
    pub options: PluginOptions,
    pub isolation: Isolation,
}

impl Client {
    /// `asked` is the agent at `NOMAD_ADDR`.
    pub async fn find(
        findings: &mut Findings,
        nomad: &Nomad,
        asked: Option<&AgentInfo>,
        state_dir: &Path,
        job: &Job,
        alloc: Option<&Allocation>,
    ) -> Self {
        let local_plugin = local_plugin(state_dir).await.ok();
        let (Some(asked), Ok(mut nodes)) = (asked, nomad.nodes().await) else {
            findings.skip(
                "client",
                "to read a client's configuration, NOMAD_TOKEN needs agent:read and node:read",
            );
            let agent = asked.filter(|agent| agent.node_id().is_some()).cloned();
            return Self {
                versions: Vec::new(),
                agent,
                is_here: local_plugin.is_some(),
                plugin: local_plugin,
            };
        };
        nodes.retain(|node| alloc.map_or(could_run(node, job), |alloc| node.id == alloc.node_id));
        let versions = nodes.iter().map(|node| node.version.clone()).collect();
        let host_name = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        let has_our_name = |node: &Node| node.name == host_name.trim();
        let is_preferred = |node: &&Node| asked.node_id().map_or(has_our_name(node), |id| node.id == id);
        let with_keeper = || nodes.iter().find(|node| node.keeper().is_some());
        let Some(node) = nodes.iter().find(is_preferred).or_else(with_keeper).or(nodes.first()) else {
            match alloc {
                Some(_) => findings.skip("client", "Nomad no longer knows its node"),
                None => findings.fail("client", "none is ready and could run this job. Check its datacenters and node_pool, and that a node there has keeper"),
            }
            return Self::default();
        };

        let label = format!("node {} ({})", short(&node.id), node.name);
        let agent = match asked.node_id() {
            Some(id) if id == node.id => Ok(asked.clone()),
            _ => nomad.client_agent(&node.id, asked.region()).await,
        };
        match &agent {
            Ok(_) => findings.ok("client", format!("the job is judged by the configuration of {label}")),
            Err(error) => {
                findings.skip("client", format!("the configuration of {label} is not checked, as {error:#}"))
            }
        }
        let agent = agent.ok();
        // `NOMAD_ADDR` may name another client, whose accounts and files are not this machine's.
        let is_this_machine = is_preferred(&node) && (has_our_name(node) || is_own_address(&node.address));
        let is_here = local_plugin.is_some() && is_this_machine;
        let plugin =
            if is_here { local_plugin } else { agent.as_ref().and_then(|agent| remote_plugin(agent, node)) };
        Self { versions, agent, plugin, is_here }
    }
}

/// Only such an address can be bound. Nothing is sent.
fn is_own_address(address: &str) -> bool {
    address.parse::<IpAddr>().is_ok_and(|address| UdpSocket::bind((address, 0)).is_ok())
}

/// The job's constraints are left to Nomad.
fn could_run(node: &Node, job: &Job) -> bool {
    let is_in_datacenter = job.datacenters.is_empty()
        || job.datacenters.iter().any(|name| WildMatch::new(name).matches(&node.datacenter));
    let is_in_pool = ["", "all", &node.node_pool].contains(&&*job.node_pool);
    let needs_keeper = job.task_groups.iter().flat_map(|group| &group.tasks).any(is_ours);
    node.is_ready() && is_in_datacenter && is_in_pool && (!needs_keeper || node.keeper().is_some())
}

async fn local_plugin(state_dir: &Path) -> Result<Plugin> {
    let options = config::decode(&ask_trial(state_dir).await?.config)?;
    Ok(Plugin { isolation: Isolation::of(&options), options })
}

fn remote_plugin(agent: &AgentInfo, node: &Node) -> Option<Plugin> {
    let isolation = match node.keeper()?.attribute("sandbox")? {
        "full" => Isolation::Full,
        "landlock" => Isolation::Landlock,
        "off" => Isolation::Off,
        _ => return None,
    };
    let sent = as_nomad_sends(&PluginOptions::shape(), agent.plugin_config()?).ok()?;
    Some(Plugin { options: PluginOptions::decode(&sent).ok()?, isolation })
}
