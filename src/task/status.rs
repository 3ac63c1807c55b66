//! What an operator can see and ask for. None of it holds a secret.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::node::Node;
use super::running::Kind;
use super::tokens::Lease;
use crate::consul::Owner;
use crate::identity::{Command, Machine, Reason, Stage};
use crate::time::Moment;

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub tokens: Vec<TokenStatus>,
    /// Running tasks for which no token is kept, companions among them.
    pub other_tasks: Vec<OtherTask>,
    /// Records that could not be read.
    pub refused: Vec<String>,
}

#[derive(Serialize, Deserialize)]
pub struct OtherTask {
    #[serde(flatten)]
    pub owner: Owner,
    pub is_companion: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TokenStatus {
    #[serde(flatten)]
    pub owner: Owner,
    pub state: TokenState,
    pub accessor: Option<String>,
    /// All tokens that the task's record holds: the current one, an unconfirmed one and those that await logout.
    #[serde(default)]
    pub held_accessors: Vec<String>,
    pub age_seconds: Option<u64>,
    pub expires_in_seconds: Option<u64>,
    pub rotations: u32,
    pub last_change_seconds_ago: Option<u64>,
    pub last_change_reason: Option<Reason>,
    pub pending_logouts: usize,
    pub pending_deregistrations: usize,
    pub fault: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TokenState {
    Starting,
    Ok,
    Replacing,
    Degraded,
    /// Its companion has stopped, and may yet come back.
    Grace,
    Stopping,
    Cleanup,
}

impl Node {
    pub fn status(&self) -> Status {
        let mut tokens: Vec<_> = self.tokens.all().iter().map(|lease| status_of(lease)).collect();
        tokens.sort_by(|a, b| a.owner.cmp(&b.owner));
        let tasks = self.tasks.lock();
        let others =
            tasks.values().filter(|task| task.lease.is_none() && !task.has_ended()).map(|task| OtherTask {
                owner: task.record.owner.clone(),
                is_companion: matches!(task.record.kind, Kind::Companion { .. }),
            });
        let mut other_tasks: Vec<_> = others.collect();
        other_tasks.sort_by(|a, b| a.owner.cmp(&b.owner));
        Status { tokens, other_tasks, refused: self.refused.lock().values().cloned().collect() }
    }

    /// Replaces the tokens of the allocation whose id begins with `prefix`, or that of one of its
    /// tasks. Ends when each has been replaced or has met a fault, or at `patience`.
    pub async fn rotate(
        &self,
        prefix: &str,
        task: Option<&str>,
        patience: std::time::Duration,
    ) -> Result<Vec<(TokenStatus, bool)>> {
        let prefix = prefix.trim().to_lowercase();
        ensure!(prefix.len() >= 2, "give at least two characters of the allocation's ID");
        let mut leases = self.tokens.all();
        leases.retain(|lease| {
            lease.holder.charter.owner.alloc_id.starts_with(&prefix)
                && lease.inspect(|machine| machine.ledger().stage == Stage::Running)
        });
        let list = |part: fn(&Owner) -> &str| {
            Vec::from_iter(
                leases
                    .iter()
                    .map(|lease| part(&lease.holder.charter.owner).to_owned())
                    .collect::<BTreeSet<_>>(),
            )
        };
        let (allocs, tasks) = (list(|owner| &owner.alloc_id), list(|owner| &owner.task));
        ensure!(
            !allocs.is_empty(),
            "no allocation on this node with a kept token begins with {prefix:?}; `status` lists them"
        );
        ensure!(
            allocs.len() == 1,
            "{prefix:?} matches several allocations, so give more of the ID: {}",
            allocs.join(", ")
        );
        leases.retain(|lease| task.is_none_or(|task| task.trim() == lease.holder.charter.owner.task));
        ensure!(!leases.is_empty(), "that task has no kept token; these do: {}", tasks.join(", "));

        let rotate = async |lease: &std::sync::Arc<Lease>| {
            let before = lease.inspect(|machine| machine.ledger().rotations);
            let is_done =
                |machine: &Machine| machine.ledger().rotations > before && machine.delivered().is_some();
            let is_settled = |machine: &Machine| is_done(machine) && machine.ledger().notice_at.is_none();
            let was_refused = lease.inspect(|machine| machine.fault().is_some());
            let is_refused = |machine: &Machine| {
                !was_refused && machine.fault().is_some_and(|fault| !fault.is_transient())
            };
            lease.command(Command::Rotate);
            let _ = tokio::time::timeout(
                patience,
                lease.until(|machine| (is_settled(machine) || is_refused(machine)).then_some(())),
            )
            .await;
            (status_of(lease), lease.inspect(is_done))
        };
        Ok(futures_util::future::join_all(leases.iter().map(rotate)).await)
    }
}

fn status_of(lease: &Lease) -> TokenStatus {
    let (charter, now) = (&lease.holder.charter, Moment::now());
    lease.inspect(|machine| {
        let ledger = machine.ledger();
        let state = match ledger.stage {
            Stage::Closed => TokenState::Cleanup,
            Stage::Stopping => TokenState::Stopping,
            _ if machine.fault().is_some() => TokenState::Degraded,
            _ if ledger.current.is_none() => TokenState::Starting,
            _ if ledger.close_at.is_some() => TokenState::Grace,
            _ if ledger.condemned.is_some() || ledger.notice_at.is_some() => TokenState::Replacing,
            _ => TokenState::Ok,
        };
        let current = ledger.current.as_ref();
        TokenStatus {
            owner: charter.owner.clone(),
            state,
            accessor: current.map(|held| held.token.accessor.clone()),
            held_accessors: (ledger.candidate.iter().chain(current))
                .chain(ledger.retiring.iter().map(|old| &old.held))
                .map(|held| held.token.accessor.clone())
                .collect(),
            age_seconds: current.map(|held| now.since(held.issued).as_secs()),
            expires_in_seconds: current
                .and_then(|held| held.expires_at())
                .map(|end| end.since(now).as_secs()),
            rotations: ledger.rotations,
            last_change_seconds_ago: ledger.last_change.map(|(at, _)| now.since(at).as_secs()),
            last_change_reason: ledger.last_change.map(|(_, reason)| reason),
            pending_logouts: ledger.retiring.len()
                + usize::from(ledger.stage == Stage::Closed && current.is_some()),
            pending_deregistrations: if ledger.advertised && ledger.stage >= Stage::Stopping {
                charter.services.len()
            } else {
                0
            },
            fault: machine.fault().map(|fault| fault.message.clone()),
        }
    })
}
