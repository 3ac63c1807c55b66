//! `status`: the node's tasks and their tokens, as the daemon sees them.

use std::path::Path;

use anyhow::Result;

use super::output::{Format, plain, plain_lines, print, print_json, print_table, short, span};
use crate::credential::TokenStatus;
use crate::daemon::{NodeStatus, ask_status};

const HEADER: [&str; 11] = [
    "ALLOC",
    "JOB",
    "TASK",
    "STATE",
    "ACCESSOR",
    "AGE",
    "EXPIRES",
    "JWT ENDS",
    "ROTATIONS",
    "LAST CHANGE",
    "PENDING",
];

pub async fn status(state_dir: &Path, format: Format) -> Result<bool> {
    let status = ask_status(state_dir).await?;
    if format.json {
        print_json(&status)?;
        return Ok(true);
    }
    let NodeStatus { version, consul, consul_fault, state_dir_fault, upgrade_refused, refused, .. } = &status;
    let address = consul.address.as_deref().unwrap_or_default();
    print(format!(
        "keeper {version}, sandbox {}, Consul at {address}, {} kept tokens\n",
        status.sandbox.into_str(),
        status.tokens.len()
    ));
    let others = status.other_tasks.iter().map(|other| {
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
    print_table(HEADER, status.tokens.iter().map(row).chain(others));

    if !status.has_agent {
        print("\nNo Nomad agent is connected. Tokens are kept all the same.");
    }
    for remark in consul_fault.iter().chain(state_dir_fault).chain(upgrade_refused).chain(refused) {
        print(format!("\n{}", plain_lines(remark, "")));
    }
    for token in &status.tokens {
        // An outage gives every task the same fault, which has been printed once above.
        if let Some(fault) = &token.fault
            && token.fault != *consul_fault
        {
            print(format!("\n{}: {}", task_label(token), plain_lines(fault, "")));
        }
    }
    Ok(true)
}

pub fn task_label(token: &TokenStatus) -> String {
    plain(&format!("{}/{}", short(&token.owner.alloc_id), token.owner.task))
}

fn row(token: &TokenStatus) -> [String; 11] {
    let or_dash = |cell: Option<String>| cell.unwrap_or_else(|| "-".into());
    let change = token.last_change_seconds_ago.zip(token.last_change_reason);
    let mut pending = Vec::new();
    if token.pending_logouts > 0 {
        pending.push(format!("{} logout", token.pending_logouts));
    }
    if token.pending_deregistrations > 0 {
        pending.push(format!("{} deregistration", token.pending_deregistrations));
    }
    [
        short(&token.owner.alloc_id),
        token.owner.job.clone(),
        token.owner.task.clone(),
        token.state.into_str().into(),
        or_dash(token.accessor.as_deref().map(short)),
        or_dash(token.age_seconds.map(span)),
        or_dash(token.expires_in_seconds.map(|seconds| format!("in {}", span(seconds)))),
        or_dash(token.jwt_expires_in_seconds.map(|seconds| format!("in {}", span(seconds)))),
        token.rotations.to_string(),
        or_dash(change.map(|(ago, reason)| format!("{} ago, {}", span(ago), reason.into_str()))),
        if pending.is_empty() { "-".into() } else { pending.join(", ") },
    ]
}
