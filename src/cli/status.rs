//! `status` and `rotate`, which ask the running plugin.

use std::path::Path;

use anyhow::Result;

use super::output::{Format, plain, plain_lines, print, print_json, print_table, progress, short, span};
use crate::plugin::{NodeStatus, Rotated, ask_rotate, ask_status};
use crate::task::TokenStatus;
use crate::word::word;

const HEADER: [&str; 10] =
    ["ALLOC", "JOB", "TASK", "STATE", "ACCESSOR", "AGE", "EXPIRES", "ROTATIONS", "LAST CHANGE", "PENDING"];

pub async fn status(state_dir: &Path, format: Format) -> Result<bool> {
    let status = ask_status(state_dir).await?;
    if format.json {
        return print_json(&status).map(|()| true);
    }
    let NodeStatus { version, sandbox, consul, consul_fault, upgrade_refused, tasks, .. } = status;
    let address = consul.address.unwrap_or_default();
    print(format!(
        "keeper {version}, sandbox {}, Consul at {address}, {} kept tokens\n",
        word(sandbox),
        tasks.tokens.len()
    ));
    let others = tasks.other_tasks.iter().map(|other| {
        let mut row = HEADER.map(|_| "-".to_owned());
        let state = if other.is_companion { "companion" } else { "no token" };
        row[..4].clone_from_slice(&[
            short(&other.owner.alloc_id),
            other.owner.job.clone(),
            other.owner.task.clone(),
            state.into(),
        ]);
        row
    });
    print_table(HEADER, tasks.tokens.iter().map(row).chain(others));

    // An outage gives every task the same fault, and it is said once.
    let faults = tasks.tokens.iter().filter_map(|token| {
        let fault = token.fault.as_ref().filter(|fault| Some(*fault) != consul_fault.as_ref())?;
        Some(format!("{}: {fault}", task_label(token)))
    });
    for remark in consul_fault.iter().chain(&upgrade_refused).chain(&tasks.refused).cloned().chain(faults) {
        print(format!("\n{}", plain_lines(&remark, "")));
    }
    Ok(true)
}

fn task_label(token: &TokenStatus) -> String {
    plain(&format!("{}/{}", short(&token.owner.alloc_id), token.owner.task))
}

fn row(token: &TokenStatus) -> [String; 10] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let change = token.last_change_seconds_ago.zip(token.last_change_reason);
    let pending = [(token.pending_logouts, "logout"), (token.pending_deregistrations, "deregistration")];
    let pending =
        pending.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
    [
        short(&token.owner.alloc_id),
        token.owner.job.clone(),
        token.owner.task.clone(),
        word(token.state),
        or_dash(token.accessor.as_deref().map(short)),
        or_dash(token.age_seconds.map(span)),
        or_dash(token.expires_in_seconds.map(|seconds| format!("in {}", span(seconds)))),
        token.rotations.to_string(),
        or_dash(change.map(|(ago, reason)| format!("{} ago, {}", span(ago), word(reason)))),
        or_dash(pending.reduce(|first, second| format!("{first}, {second}"))),
    ]
}

pub async fn rotate(state_dir: &Path, alloc: String, task: Option<String>, format: Format) -> Result<bool> {
    let waiting = progress("Waiting for the new token and the notice...");
    let outcomes = ask_rotate(state_dir, alloc, task).await;
    drop(waiting);
    let outcomes = outcomes?;
    if format.json {
        print_json(&outcomes)?;
    }
    for Rotated { replaced, token } in outcomes.iter().filter(|_| !format.json) {
        let outcome = match (replaced, &token.fault) {
            (true, _) => {
                format!("replaced; the new accessor is {}", token.accessor.as_deref().unwrap_or_default())
            }
            (false, fault) => format!(
                "not replaced yet, and keeper keeps trying: {}",
                fault.as_deref().unwrap_or("Consul is slow")
            ),
        };
        print(format!("{}: {}", task_label(token), plain_lines(&outcome, "")));
    }
    Ok(outcomes.iter().all(|outcome| outcome.replaced))
}
