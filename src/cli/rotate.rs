//! `rotate`: one allocation's tokens, or those of many, one allocation after the other.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::SignedDuration;
use tokio::time::{Instant, sleep};

use super::output::{Format, plain_lines, print, print_json, progress, short};
use super::status::task_label;
use crate::credential::{Condition, TokenStatus};
use crate::daemon::{Rotated, ask_rotate, ask_status};

/// For a splay, a drain and a template's wait together.
const NOTICE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).args(["alloc", "job", "all"]))]
pub struct RotateArgs {
    /// The allocation's ID, or the beginning of it
    alloc: Option<String>,
    /// One of its tasks [default: all]
    task: Option<String>,
    /// This node's allocations of a job, and of the jobs that it has dispatched or launched
    #[arg(long, value_name = "ID")]
    job: Option<String>,
    /// The job's namespace, if several have such a job
    #[arg(long, value_name = "NAME", requires = "job")]
    namespace: Option<String>,
    /// All of this node's allocations
    #[arg(long)]
    all: bool,
    /// With --job and --all: the pause between one allocation's notices and the next one's new tokens
    #[arg(long, value_name = "DURATION", default_value = "1s")]
    interval: SignedDuration,
}

pub async fn rotate(state_dir: &Path, args: RotateArgs, format: Format) -> Result<bool> {
    let allocs = match &args.alloc {
        Some(alloc) => vec![alloc.clone()],
        None => choose(&ask_status(state_dir).await?.tokens, &args)?,
    };
    let mut all_outcomes = Vec::new();
    let mut failure = None;
    for (done, alloc) in allocs.iter().enumerate() {
        if done > 0 {
            sleep(args.interval.unsigned_abs()).await;
        }
        let waiting = progress("Waiting for the new token and the notice...");
        let outcomes = rotate_allocation(state_dir, alloc, args.task.clone()).await;
        drop(waiting);
        let outcomes = match outcomes {
            Ok(outcomes) => outcomes,
            Err(error) if args.alloc.is_some() => return Err(error),
            Err(_) if has_ended(state_dir, alloc).await => continue,
            Err(error) => {
                failure = Some(format!("{}: {error:#}", short(alloc)));
                break;
            }
        };
        if !format.json {
            for outcome in &outcomes {
                print(format!("{}: {}", task_label(&outcome.token), plain_lines(&describe(outcome), "")));
            }
        }
        let is_settled = outcomes.iter().all(|one| one.replaced && !is_notice_pending(&one.token));
        all_outcomes.extend(outcomes);
        // Whatever stopped this one would most likely take the others down too.
        let left = allocs.len() - done - 1;
        if !is_settled && left > 0 {
            failure =
                Some(format!("stopped at {}, and left {left} more allocations as they are", short(alloc)));
            break;
        }
    }
    if format.json {
        print_json(&all_outcomes)?;
    }
    if let Some(failure) = failure {
        bail!(failure);
    }
    Ok(all_outcomes.iter().all(|outcome| outcome.replaced))
}

/// The ids of the allocations.
fn choose(tokens: &[TokenStatus], args: &RotateArgs) -> Result<Vec<String>> {
    let (mut allocs, mut namespaces) = (BTreeSet::new(), BTreeSet::new());
    for token in tokens.iter().filter(|token| token.is_in_use()) {
        let owner = &token.owner;
        let is_of_job = |job: &str| owner.job == job || owner.job.starts_with(&format!("{job}/"));
        if args.job.as_deref().map(str::trim).is_none_or(is_of_job)
            && args.namespace.as_deref().is_none_or(|namespace| namespace.trim() == owner.namespace)
        {
            allocs.insert(owner.alloc_id.clone());
            namespaces.insert(&*owner.namespace);
        }
    }
    if let Some(job) = &args.job {
        ensure!(
            !allocs.is_empty(),
            "job {job:?} has no kept token on this node; `status` lists those that do"
        );
        let list = Vec::from_iter(namespaces.iter().copied()).join(", ");
        ensure!(namespaces.len() == 1, "several namespaces have a job {job:?}, so add --namespace: {list}");
    }
    Ok(allocs.into_iter().collect())
}

/// The daemon waits only a short while for a notice, so a longer one is waited for here.
async fn rotate_allocation(state_dir: &Path, alloc: &str, task: Option<String>) -> Result<Vec<Rotated>> {
    let mut outcomes = ask_rotate(state_dir, alloc.into(), task).await?;
    let deadline = Instant::now() + NOTICE_TIMEOUT;
    let is_awaited = |one: &Rotated| one.replaced && one.token.state == Condition::Replacing;
    while outcomes.iter().any(is_awaited) && Instant::now() < deadline {
        sleep(Duration::from_millis(500)).await;
        let tokens = ask_status(state_dir).await?.tokens;
        for Rotated { token, .. } in &mut outcomes {
            match tokens.iter().find(|now| now.owner == token.owner && now.relayed == token.relayed) {
                Some(now) => *token = now.clone(),
                None => token.state = Condition::Cleanup,
            }
        }
    }
    Ok(outcomes)
}

async fn has_ended(state_dir: &Path, alloc_id: &str) -> bool {
    let is_running = |token: &TokenStatus| token.owner.alloc_id == alloc_id && token.is_in_use();
    ask_status(state_dir).await.is_ok_and(|status| !status.tokens.iter().any(is_running))
}

fn is_notice_pending(token: &TokenStatus) -> bool {
    matches!(token.state, Condition::Replacing | Condition::Degraded)
}

fn describe(Rotated { replaced, token }: &Rotated) -> String {
    if !*replaced {
        let reason = token.fault.as_deref().unwrap_or("Consul is slow");
        return format!("not replaced yet, and keeper keeps trying: {reason}");
    }
    let replaced = format!("replaced; the new accessor is {}", token.accessor.as_deref().unwrap_or_default());
    match &token.fault {
        Some(fault) => format!("{replaced}. But: {fault}"),
        None if is_notice_pending(token) => format!("{replaced}. The task has not heard of it yet"),
        None => replaced,
    }
}
