//! Reading the cluster: a few lists, and then one request for each running job and each Consul node.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::stream::{self, StreamExt};
use serde::Deserialize;

use crate::cli::catalog;
use crate::cli::clients::Clients;
use crate::cli::doctor::findings::Findings;
use crate::fault::Fault;
use crate::nomad::{Allocation, Job, Node, Nomad};

const REQUESTS_AT_ONCE: usize = 4;

/// What is `None` could not be read, and a finding says so.
pub struct Survey {
    pub nodes: Option<Vec<Node>>,
    /// Listed before Consul was read and again after, as allocations start and end meanwhile.
    pub allocations: Option<(Vec<Allocation>, Vec<Allocation>)>,
    pub sees_all_namespaces: bool,
    /// By namespace and id: those with a running allocation.
    pub jobs: BTreeMap<(String, String), Job>,
    /// Those of all tokens from a login.
    pub token_descriptions: Option<Vec<String>>,
    pub catalog: Option<Vec<catalog::Entry>>,
}

impl Survey {
    pub async fn take(nomad: &Nomad, clients: &Clients, findings: &mut Findings) -> Self {
        let nodes = findings.unless_hidden("nodes", nomad.nodes().await);
        let before = findings.unless_hidden("allocations", nomad.allocations_with_tasks().await);
        let sees_all_namespaces = before.is_some() && nomad.may_read_all_namespaces().await;
        if before.is_some() && !sees_all_namespaces {
            findings.skip("namespaces", "only those in which NOMAD_TOKEN has read-job are checked");
        }
        let tokens = token_descriptions(clients).await;
        let token_descriptions = findings.unless_hidden(
            "tokens",
            tokens.map_err(|fault| format!("CONSUL_HTTP_TOKEN needs acl:read: {fault}")),
        );
        let catalog = catalog::read(&clients.consul.local().agent, clients.operator_token.as_ref()).await;
        let catalog = findings.unless_hidden("services", catalog);
        let mut allocations = None;
        if let Some(before) = before {
            let after = findings.unless_hidden("allocations", nomad.allocations_with_tasks().await);
            allocations = after.map(|after| (before, after));
        }
        let running = allocations.iter().flat_map(|(_, after)| after).filter(|alloc| alloc.is_up());
        let names = running.map(|alloc| (alloc.namespace.clone(), alloc.job_id.clone())).collect();
        let jobs = jobs(nomad, names, findings).await;
        Self { nodes, allocations, sees_all_namespaces, jobs, token_descriptions, catalog }
    }
}

async fn jobs(
    nomad: &Nomad,
    names: BTreeSet<(String, String)>,
    findings: &mut Findings,
) -> BTreeMap<(String, String), Job> {
    let total = names.len();
    let read = async |name: (String, String)| (nomad.job(&name.0, &name.1).await, name);
    let mut replies = stream::iter(names).map(read).buffer_unordered(REQUESTS_AT_ONCE);
    let (mut jobs, mut errors) = (BTreeMap::new(), Vec::new());
    while let Some((reply, name)) = replies.next().await {
        match reply {
            Ok(job) => _ = jobs.insert(name, job),
            Err(error) => errors.push(error),
        }
        findings.show_progress(format!("Reading job {} of {total}...", jobs.len() + errors.len()));
    }
    if let Some(error) = errors.first() {
        findings.skip("jobs", format!("{} of {total} could not be read: {error:#}", errors.len()));
    }
    jobs
}

async fn token_descriptions(clients: &Clients) -> Result<Vec<String>, Fault> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Listed {
        description: String,
        auth_method: Option<String>,
    }
    let tokens: Vec<Listed> = clients.read(&["acl", "tokens"]).await?;
    Ok(tokens
        .into_iter()
        .filter(|token| token.auth_method.is_some())
        .map(|token| token.description)
        .collect())
}
