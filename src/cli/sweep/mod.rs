//! `sweep`: the tokens that no daemon will log out. A destroyed node leaves some behind, and a snapshot
//! restore revives some that were logged out.

mod services;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::clients::{consul_from_environment, operator_token};
use super::output::{Format, plain, print, print_json, print_table, progress, short, span};
use crate::consul::{Agent, Consul};
use crate::credential::Condition;
use crate::daemon::{NodeStatus, ask_end_allocations, ask_status};
use crate::fault::Fault;
use crate::nomad::{Nomad, unused_name};
use crate::proxy::UNNAMED_NODE;
use crate::secret::Secret;
use crate::state::{Owner, Scope};

#[derive(clap::Args)]
pub struct SweepArgs {
    /// Delete them; without this they are only listed
    #[arg(long)]
    yes: bool,
    /// Spare tokens that are younger, or whose allocation ended less long ago
    #[arg(long, value_name = "DURATION", default_value = "10m")]
    min_age: SignedDuration,
    /// The ID, or its first 8 characters, of a node of this cluster that Nomad has forgotten
    #[arg(long, value_name = "ID")]
    node: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ListedToken {
    #[serde(rename = "AccessorID")]
    accessor: String,
    description: String,
    /// Anyone who may write tokens can copy a description, but only a login sets this.
    auth_method: Option<String>,
    create_time: Timestamp,
    create_index: u64,
    namespace: Option<String>,
    partition: Option<String>,
}

/// A token that keeper logged in for.
struct KeeperToken {
    owner: Owner,
    listed: ListedToken,
}

#[derive(Serialize)]
struct Orphan {
    accessor: String,
    #[serde(flatten)]
    owner: Owner,
    age_seconds: u64,
    /// Its task still runs, with a newer token.
    superseded: bool,
    deleted: bool,
    #[serde(skip)]
    scope: Scope,
}

#[derive(Default, Serialize)]
struct Outcome {
    tokens: Vec<Orphan>,
    /// How many tokens seem unused, but are younger than `--min-age`.
    too_young: usize,
    /// Allocations that are over, but never logged out at this node's relay.
    relayed_allocations: BTreeSet<String>,
    /// They may belong to another Nomad cluster or region, so their tokens are spared.
    unknown_nodes: BTreeSet<String>,
    /// Why the tokens of this node's running tasks were not checked, if they were not.
    running_tasks_unchecked: Option<String>,
    #[serde(flatten)]
    services: services::Outcome,
    errors: Vec<String>,
}

pub async fn sweep(state_dir: &Path, args: SweepArgs, format: Format) -> Result<bool> {
    let forgotten_nodes: Vec<_> = args.node.iter().map(|id| id.trim().to_lowercase()).collect();
    ensure!(forgotten_nodes.iter().all(|id| id.len() >= 8), "give --node at least 8 characters of the ID");
    let operator = operator_token()?
        .context("set CONSUL_HTTP_TOKEN to a token with acl:read, or acl:write for --yes")?;
    let consul = Consul::new(consul_from_environment()?);
    let agent = &consul.local().agent;

    // Tokens are listed first, so Nomad and the daemon, asked afterwards, know the task of each.
    let listing = progress("Listing tokens and allocations...");
    let tokens = list_tokens(agent, &operator).await?;
    let nomad = Nomad::from_environment()?;
    let found = find_orphans(&tokens, &nomad, state_dir, &forgotten_nodes, args.min_age).await;
    let mut outcome = found.context("nothing was deleted")?;
    let found = services::find(agent, &operator, &nomad, Timestamp::now().checked_sub(args.min_age)?).await;
    outcome.services = found.context("nothing was deleted")?;
    drop(listing);

    if args.yes {
        // First, or the relay would replace the tokens that are deleted.
        if !outcome.relayed_allocations.is_empty() {
            let alloc_ids = outcome.relayed_allocations.iter().cloned().collect();
            ask_end_allocations(state_dir, alloc_ids).await.context("nothing was deleted")?;
        }
        outcome.errors = delete(agent, &operator, &mut outcome.tokens).await;
        outcome.errors.extend(outcome.services.delete(agent, &operator).await);
    }
    if format.json {
        print_json(&outcome)?;
    } else {
        show(&outcome, args.yes);
    }
    Ok(outcome.errors.is_empty())
}

/// By accessor.
async fn list_tokens(agent: &Agent, operator: &Secret) -> Result<HashMap<String, KeeperToken>, Fault> {
    let all: Vec<ListedToken> =
        agent.operate(Method::GET, &["acl", "tokens"], Some(operator), agent.scope()).await?;
    let mut tokens = HashMap::new();
    for listed in all {
        if listed.auth_method.is_some()
            && let Some(owner) = Owner::from_description(&listed.description)
        {
            tokens.insert(listed.accessor.clone(), KeeperToken { owner, listed });
        }
    }
    Ok(tokens)
}

async fn find_orphans(
    tokens: &HashMap<String, KeeperToken>,
    nomad: &Nomad,
    state_dir: &Path,
    forgotten_nodes: &[String],
    min_age: SignedDuration,
) -> Result<Outcome> {
    let now = Timestamp::now();
    let nodes: HashSet<_> = nomad.nodes().await?.into_iter().map(|node| node.id).collect();
    let status = ask_status(state_dir).await;
    let relayed =
        Vec::from_iter(status.iter().flat_map(|status| &status.tokens).filter(|token| token.relayed));
    let owners = tokens.values().map(|token| &token.owner).chain(relayed.iter().map(|token| &token.owner));
    let namespaces = owners.map(|owner| owner.namespace.clone()).collect();
    let Allocations { living, over } = list_allocations(nomad, namespaces, now.checked_sub(min_age)?).await?;
    // An allocation that this Nomad does not list may be another cluster's, unless its node is this one's.
    let is_of_this_cluster = |owner: &Owner| {
        let is_forgotten = forgotten_nodes.iter().any(|prefix| owner.node_id.starts_with(prefix));
        nodes.contains(&owner.node_id)
            || is_forgotten
            || (owner.node_id == UNNAMED_NODE && over.contains(&owner.alloc_id))
    };

    let mut outcome = Outcome::default();
    let mut superseded = HashSet::new();
    match &status {
        // A record that cannot be read could hold any token.
        Ok(status) if !status.refused.is_empty() => {
            outcome.running_tasks_unchecked = Some("the daemon cannot read a record; see `status`".into());
        }
        Ok(status) => superseded = superseded_tokens(tokens, status),
        Err(error) => outcome.running_tasks_unchecked = Some(format!("{error:#}")),
    }

    for token in relayed.iter().filter(|token| token.state != Condition::Cleanup) {
        let is_young = token.age_seconds.is_some_and(|age| age < min_age.unsigned_abs().as_secs());
        let may_be_in_use =
            living.contains(&token.owner.alloc_id) || (is_young && !over.contains(&token.owner.alloc_id));
        if may_be_in_use {
            continue;
        }
        if is_of_this_cluster(&token.owner) {
            outcome.relayed_allocations.insert(token.owner.alloc_id.clone());
        } else {
            outcome.unknown_nodes.insert(token.owner.node_id.clone());
        }
    }

    for KeeperToken { owner, listed } in tokens.values() {
        let age = now.duration_since(listed.create_time);
        let is_superseded = superseded.contains(&listed.accessor);
        let may_be_in_use = living.contains(&owner.alloc_id) && !is_superseded;
        if may_be_in_use {
            continue;
        }
        if age < min_age {
            outcome.too_young += 1;
            continue;
        }
        if !is_superseded && !is_of_this_cluster(owner) {
            outcome.unknown_nodes.insert(owner.node_id.clone());
            continue;
        }
        outcome.tokens.push(Orphan {
            accessor: listed.accessor.clone(),
            owner: owner.clone(),
            age_seconds: age.unsigned_abs().as_secs(),
            superseded: is_superseded,
            deleted: false,
            scope: Scope { ns: listed.namespace.clone(), partition: listed.partition.clone() },
        });
    }
    outcome.tokens.sort_by_key(|token| (token.owner.clone(), token.accessor.clone()));
    Ok(outcome)
}

#[derive(Default)]
struct Allocations {
    living: HashSet<String>,
    over: HashSet<String>,
}

async fn list_allocations(
    nomad: &Nomad,
    mut namespaces: BTreeSet<String>,
    recently: Timestamp,
) -> Result<Allocations> {
    // Only a token for every namespace may read one that does not exist.
    namespaces.insert(unused_name());
    let mut found = Allocations::default();
    for namespace in &namespaces {
        let allocations = nomad.allocations(namespace).await;
        for alloc in allocations.context("NOMAD_TOKEN must have read-job in every namespace")? {
            // One that has just ended may still be draining, or cleaning up with its tokens.
            if !alloc.is_over() || alloc.has_changed_since(recently) {
                found.living.insert(alloc.id);
            } else {
                found.over.insert(alloc.id);
            }
        }
    }
    Ok(found)
}

/// The accessors of tokens that the plugin's tasks once had, and that the daemon has let go of.
///
/// A login's token is in Consul before the daemon has the reply, so a token that the daemon does not hold
/// may be about to be used. A task logs in for one token at a time, so this is never true of a token that
/// is older than the task's current one.
fn superseded_tokens(tokens: &HashMap<String, KeeperToken>, status: &NodeStatus) -> HashSet<String> {
    let held: HashSet<_> = status.tokens.iter().flat_map(|task| &task.held_accessors).collect();
    let mut current_indexes = BTreeMap::new();
    for task in &status.tokens {
        // In any other state the process may not have heard of its current token yet.
        let current = task.accessor.as_ref().and_then(|accessor| tokens.get(accessor));
        let index = match current {
            Some(current) if task.state == Condition::Ok => current.listed.create_index,
            _ => 0,
        };
        // A task can have a token of ours and one of Nomad's, and the older one counts.
        let lowest = current_indexes.entry(&task.owner).or_insert(index);
        *lowest = index.min(*lowest);
    }
    let mut superseded = HashSet::new();
    for (accessor, token) in tokens {
        let Some(current_index) = current_indexes.get(&token.owner) else { continue };
        if token.listed.create_index < *current_index && !held.contains(accessor) {
            superseded.insert(accessor.clone());
        }
    }
    superseded
}

/// Returns a message for each token that may still exist.
async fn delete(agent: &Agent, operator: &Secret, tokens: &mut [Orphan]) -> Vec<String> {
    let total = tokens.len();
    let deleting = progress("Deleting...");
    let mut refused = Vec::new();
    for (done, token) in tokens.iter_mut().enumerate() {
        deleting.set_message(format!("Deleting {} of {total}...", done + 1));
        let path = ["acl", "token", &token.accessor];
        match agent.operate::<bool>(Method::DELETE, &path, Some(operator), &token.scope).await {
            Ok(_) => token.deleted = true,
            Err(fault) => refused.push((token, fault)),
        }
    }
    if refused.is_empty() {
        return Vec::new();
    }

    // Newer Consul refuses to delete a token that has expired or been logged out since the list. A proxy can
    // give the same 404 for a token that exists, so a second list decides.
    let remaining = list_tokens(agent, operator).await;
    let mut errors = Vec::new();
    for (token, fault) in refused {
        token.deleted = remaining.as_ref().is_ok_and(|remaining| !remaining.contains_key(&token.accessor));
        if !token.deleted {
            errors.push(format!("cannot delete {}: {fault}", token.accessor));
        }
    }
    errors
}

fn show(outcome: &Outcome, has_deleted: bool) {
    let Outcome {
        tokens,
        too_young,
        relayed_allocations,
        unknown_nodes,
        running_tasks_unchecked,
        services,
        errors,
    } = outcome;
    if tokens.is_empty() {
        print("Found no token of keeper's to delete.");
    } else {
        let header = ["ACCESSOR", "NODE", "ALLOC", "NAMESPACE", "JOB", "TASK", "AGE", "REASON"];
        print_table(header, tokens.iter().map(row));
        if has_deleted {
            print(format!(
                "\nDeleted {} of {}.",
                tokens.iter().filter(|token| token.deleted).count(),
                tokens.len()
            ));
        } else {
            print("\nAdd --yes to delete them.");
        }
    }
    if *too_young > 0 {
        print(format!("Spared {too_young} that seem unused, but are younger than --min-age."));
    }
    if !relayed_allocations.is_empty() {
        let list = plain(&Vec::from_iter(relayed_allocations.iter().map(|id| short(id))).join(", "));
        let outcome = if has_deleted { "It is ending their logins" } else { "Add --yes to end their logins" };
        print(format!(
            "These allocations are over, but never logged out at this node's relay: {list}. {outcome}."
        ));
    }
    if let Some(reason) = running_tasks_unchecked {
        print(plain(&format!("The tokens of running allocations were not checked: {reason}")));
    }
    if unknown_nodes.contains(UNNAMED_NODE) {
        print(format!(
            "Spared relayed tokens whose allocations this Nomad does not know. Only if no other Nomad cluster or \
             region uses this Consul, add --node {UNNAMED_NODE}"
        ));
    }
    for node in unknown_nodes.iter().filter(|node| *node != UNNAMED_NODE) {
        print(plain(&format!(
            "Spared the tokens of a node that this Nomad does not know. If it was one of its own, add --node {node}"
        )));
    }
    services.show(has_deleted);
    for error in errors {
        print(plain(error));
    }
}

fn row(token: &Orphan) -> [String; 8] {
    let Owner { node_id, namespace, job, alloc_id, task } = token.owner.clone();
    let reason = if token.superseded { "superseded" } else { "alloc over" };
    let age = span(token.age_seconds);
    [token.accessor.clone(), short(&node_id), short(&alloc_id), namespace, job, task, age, reason.into()]
}
