//! `sweep`: the tokens that no plugin is left to log out, such as those of a destroyed node.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::clients::{consul_from_environment, operator_token};
use super::output::{Format, plain, print, print_json, print_table, progress, short, span};
use crate::consul::{Consul, Owner, Scope};
use crate::nomad::{Allocation, Nomad};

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
struct Listed {
    #[serde(rename = "AccessorID")]
    accessor: String,
    description: String,
    /// Anyone who may write tokens can copy a description, but only a login sets this.
    auth_method: Option<String>,
    create_time: Timestamp,
    namespace: Option<String>,
    partition: Option<String>,
}

#[derive(Serialize)]
struct Orphan {
    accessor: String,
    #[serde(flatten)]
    owner: Owner,
    age_seconds: u64,
    deleted: bool,
    #[serde(skip)]
    scope: Scope,
}

#[derive(Serialize)]
struct Outcome {
    tokens: Vec<Orphan>,
    /// They may belong to another Nomad cluster or region, so their tokens are spared.
    unknown_nodes: BTreeSet<String>,
    errors: Vec<String>,
}

pub async fn sweep(args: SweepArgs, format: Format) -> Result<bool> {
    let forgotten: Vec<_> = args.node.iter().map(|id| id.trim().to_lowercase()).collect();
    ensure!(forgotten.iter().all(|id| id.len() >= 8), "give --node at least 8 characters of the ID");
    let operator = operator_token()?
        .context("set CONSUL_HTTP_TOKEN to a token with acl:read, or acl:write for --yes")?;
    let consul = Consul::new(consul_from_environment()?);
    let agent = &consul.local().agent;

    // Tokens first: one that is made after this cannot be missing from what Nomad then says.
    progress("Listing tokens and allocations...");
    let listed: Vec<Listed> =
        agent.operate(Method::GET, &["acl", "tokens"], Some(&operator), agent.scope()).await?;
    let ours = listed.into_iter().filter_map(|token| {
        let (owner, age) = (
            Owner::from_description(&token.description)?,
            Timestamp::now().duration_since(token.create_time),
        );
        (token.auth_method.is_some() && age >= args.min_age).then(|| Orphan {
            accessor: token.accessor,
            owner,
            age_seconds: age.unsigned_abs().as_secs(),
            deleted: false,
            scope: Scope { ns: token.namespace, partition: token.partition },
        })
    });
    let found =
        without_the_living(ours.collect(), &forgotten, Timestamp::now().checked_sub(args.min_age)?).await;
    progress("");
    let mut outcome = found.context("nothing was deleted")?;

    let total = outcome.tokens.len();
    for (done, token) in outcome.tokens.iter_mut().enumerate().filter(|_| args.yes) {
        progress(&format!("Deleting {} of {total}...", done + 1));
        match agent
            .operate::<bool>(
                Method::DELETE,
                &["acl", "token", &token.accessor],
                Some(&operator),
                &token.scope,
            )
            .await
        {
            Ok(_) => token.deleted = true,
            Err(fault) => outcome.errors.push(format!("cannot delete {}: {fault}", token.accessor)),
        }
    }
    progress("");
    if format.json {
        print_json(&outcome)?
    } else {
        show(&outcome, args.yes)
    }
    Ok(outcome.errors.is_empty())
}

async fn without_the_living(
    mut tokens: Vec<Orphan>,
    forgotten: &[String],
    recently: Timestamp,
) -> Result<Outcome> {
    let nomad = Nomad::from_environment()?;
    let nodes: HashSet<_> = nomad.nodes().await?.into_iter().map(|node| node.id).collect();
    // Asked for all namespaces at once, Nomad silently leaves out those that the token may not read. Only a
    // token for every namespace may read one that does not exist.
    let absent = format!("keeper-{:016x}", fastrand::u64(..));
    let namespaces: BTreeSet<_> =
        tokens.iter().map(|token| &token.owner.namespace).chain([&absent]).collect();
    // One that has just ended may still be draining, or cleaning up with its tokens.
    let is_living = |alloc: &Allocation| !alloc.is_over() || alloc.has_changed_since(recently);
    let mut living = HashSet::new();
    for namespace in namespaces {
        let allocations = nomad
            .allocations(namespace)
            .await
            .context("NOMAD_TOKEN must have read-job in every namespace")?;
        living.extend(allocations.into_iter().filter(is_living).map(|alloc| alloc.id));
    }
    tokens.retain(|token| !living.contains(&token.owner.alloc_id));

    let is_unknown =
        |node: &String| !nodes.contains(node) && !forgotten.iter().any(|id| node.starts_with(id));
    let unknown_nodes = tokens
        .extract_if(.., |token| is_unknown(&token.owner.node_id))
        .map(|token| token.owner.node_id)
        .collect();
    tokens.sort_by(|a, b| a.owner.cmp(&b.owner));
    Ok(Outcome { tokens, unknown_nodes, errors: Vec::new() })
}

fn show(Outcome { tokens, unknown_nodes, errors }: &Outcome, has_deleted: bool) {
    let row = |Orphan { accessor, owner, age_seconds, .. }: &Orphan| {
        let Owner { node_id, namespace, job, alloc_id, task } = owner.clone();
        [accessor.clone(), short(&node_id), short(&alloc_id), namespace, job, task, span(*age_seconds)]
    };
    if tokens.is_empty() {
        print("No token of keeper's has outlived its allocation.");
    } else {
        print_table(["ACCESSOR", "NODE", "ALLOC", "NAMESPACE", "JOB", "TASK", "AGE"], tokens.iter().map(row));
        print(match has_deleted {
            true => format!("\nDeleted {} of {}.", tokens.len() - errors.len(), tokens.len()),
            false => "\nTheir allocations are over. Add --yes to delete them.".into(),
        });
    }
    for node in unknown_nodes {
        print(plain(&format!(
            "Spared the tokens of a node that this Nomad does not know. If it was one of its own, add --node {node}"
        )));
    }
    errors.iter().for_each(|error| print(plain(error)));
}
