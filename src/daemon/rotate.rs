//! Replacing tokens because an operator asks.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::credential::{Kept, TokenStatus};

pub const ROTATE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
pub struct Rotated {
    pub replaced: bool,
    #[serde(flatten)]
    pub token: TokenStatus,
}

/// Replaces the tokens of the allocation whose id begins with `prefix`, or that of one of its tasks.
pub async fn rotate(all: Vec<Arc<dyn Kept>>, prefix: &str, task: Option<&str>) -> Result<Vec<Rotated>> {
    let prefix = prefix.trim().to_lowercase();
    ensure!(prefix.len() >= 2, "give at least two characters of the allocation's ID");
    let (mut allocs, mut tasks, mut chosen) = (BTreeSet::new(), BTreeSet::new(), Vec::new());
    for token in all {
        let status = token.status();
        let (is_in_use, owner) = (status.is_in_use(), status.owner);
        if is_in_use && owner.alloc_id.starts_with(&prefix) {
            if task.is_none_or(|task| task.trim() == owner.task) {
                chosen.push(token);
            }
            allocs.insert(owner.alloc_id);
            tasks.insert(owner.task);
        }
    }
    let list = |names: BTreeSet<String>| Vec::from_iter(names).join(", ");
    ensure!(
        !allocs.is_empty(),
        "no allocation on this node with a kept token begins with {prefix:?}; `status` lists them"
    );
    ensure!(
        allocs.len() == 1,
        "{prefix:?} matches several allocations, so give more of the ID: {}",
        list(allocs)
    );
    ensure!(!chosen.is_empty(), "that task has no kept token; these do: {}", list(tasks));
    Ok(futures_util::future::join_all(chosen.iter().map(|token| rotate_one(&**token))).await)
}

/// Ends when the token is replaced and its task told, at a fault that needs a fix, or at the timeout.
async fn rotate_one(token: &dyn Kept) -> Rotated {
    let credential = token.credential();
    let rotations = || credential.state(|state| state.rotations);
    let (before, was_degraded) = (rotations(), credential.worst_fault().is_some());
    let is_replaced = || rotations() > before && token.is_delivered();
    let is_refused = || !was_degraded && credential.worst_fault().is_some_and(|fault| !fault.is_transient());
    token.wake();
    credential.request_rotation();
    let settled = credential.until(|| (is_replaced() && !token.is_notice_pending()) || is_refused());
    let _ = tokio::time::timeout(ROTATE_TIMEOUT, settled).await;
    Rotated { replaced: is_replaced(), token: token.status() }
}
