//! The task that runs no process, and keeps the tokens of its siblings on other drivers.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::charter::{Charter, Recipient};
use super::spec::Spec;
use super::tokens::{Lease, Tokens};
use crate::identity::{Command, Stage};
use crate::task_dir::{Gate, TaskDir};
use crate::time::Moment;

/// A driver cannot tell a restart from a final stop, so tokens outlast a companion by this long.
pub const GRACE: Duration = Duration::from_secs(30);
/// Nomad starts all prestart tasks at once. By now another one has shown itself.
const PRESTART_SHOWS_WITHIN: Duration = Duration::from_millis(250);
/// Nomad writes a JWT within a moment of making the task's directory.
const JWT_DUE_WITHIN: Duration = Duration::from_secs(5);
const START_DUE_WITHIN: Duration = Duration::from_secs(10);
/// Nomad loses an event that reaches it after the allocation's last task has ended.
const EVENT_ARRIVES_WITHIN: Duration = Duration::from_secs(1);

/// Puts up a gate for each served task, before Nomad starts them.
pub async fn prepare(spec: &Spec, tokens: &Tokens) -> Result<Vec<Charter>> {
    let options = spec.options.consul.clone().unwrap_or_default();
    let names: std::collections::BTreeSet<_> = spec.options.serve.iter().collect();
    let served: Vec<_> = names.into_iter().map(|task| Charter::for_served(spec, task, &options)).collect();
    let is_first_start = served.iter().any(|charter| !charter.dir.has("secrets"));
    if is_first_start {
        sleep(PRESTART_SHOWS_WITHIN).await;
    }
    for Charter { dir, .. } in &served {
        let task = &dir.task;
        ensure!(
            *dir != spec.dir && task != "alloc",
            "serve: {task:?} cannot be served; name the group's other tasks"
        );
        ensure!(
            !Gate(dir).was_bypassed(),
            "serve: task {task:?} does not start after the companion. Give the companion lifecycle {{ hook = \"prestart\", \
             sidecar = true }}; a prestart task cannot be served, so run that one on the keeper driver"
        );
        let prepared = match lease_of(dir, tokens) {
            None => Gate(dir).close(),
            Some(lease) => {
                ensure!(is_kept_by(&spec.dir.task, &lease), kept_already(task));
                Gate(dir).write_template().map(drop)
            }
        };
        prepared.with_context(|| format!("serve: task {task:?}"))?;
    }
    Ok(served)
}

/// Takes over, or opens, a lease for each served task. Ends when all have one.
pub async fn serve(companion: &str, served: &[Charter], tokens: &Arc<Tokens>) {
    join_all(served.iter().map(async |charter| {
        if lease_of(&charter.dir, tokens).is_none() {
            wait_for_jwt(companion, charter, tokens).await;
        }
        match lease_of(&charter.dir, tokens) {
            None => tokens.open(charter.clone()).command(Command::Started),
            Some(lease) if is_kept_by(companion, &lease) => lease.command(Command::CloseAt(None)),
            Some(_) => {
                tokens.events.emit(&charter.owner.alloc_id, companion, kept_already(&charter.dir.task))
            }
        }
    }))
    .await;
}

/// Begins the grace period.
pub async fn withdraw(companion: &str, served: &[Charter], tokens: &Tokens) {
    let mut has_warned = false;
    for Charter { dir, owner, .. } in served {
        if let Some(lease) = lease_of(dir, tokens).filter(|lease| is_kept_by(companion, lease)) {
            lease.command(Command::CloseAt(Some(Moment::now() + GRACE)));
        } else if dir.path().exists() && !dir.has("secrets") {
            // The task that was meant finds no template, and ends the allocation long before we would ask.
            tokens.events.emit(&owner.alloc_id, companion, not_started(&dir.task));
            let _ = Gate(dir).refuse("keeper: the companion has stopped. A poststop task cannot be served, so run it on the keeper driver");
            has_warned = true;
        }
    }
    if has_warned {
        sleep(EVENT_ARRIVES_WITHIN).await;
    }
}

fn not_started(task: &str) -> String {
    format!("Task {task:?} has not started: if the group has no such task, correct its name in serve")
}

fn kept_already(task: &str) -> String {
    format!("serve: task {task:?} has its token kept already; remove it from this list")
}

fn is_kept_by(name: &str, lease: &Lease) -> bool {
    matches!(&lease.holder.charter.recipient, Recipient::Served { companion } if companion == name)
}

fn lease_of(dir: &TaskDir, tokens: &Tokens) -> Option<Arc<Lease>> {
    let is_open = |lease: &Lease| lease.inspect(|machine| machine.ledger().stage < Stage::Closed);
    tokens.all().into_iter().find(|lease| lease.holder.charter.dir == *dir && is_open(lease))
}

async fn wait_for_jwt(companion: &str, Charter { owner, dir, identity, .. }: &Charter, tokens: &Tokens) {
    let task = &dir.task;
    let (mut since, mut has_begun, mut is_reported) = (Moment::now(), false, false);
    while !identity.is_in(dir) {
        if !has_begun && dir.has("secrets") {
            (since, has_begun, is_reported) = (Moment::now(), true, false);
        }
        let waited = Moment::now().since(since);
        if !is_reported && waited > if has_begun { JWT_DUE_WITHIN } else { START_DUE_WITHIN } {
            is_reported = true;
            let message = match has_begun {
                true => format!("Task {task:?} is held because it has no JWT file: add {}", identity.block()),
                false => not_started(task),
            };
            for listener in [companion].into_iter().chain(has_begun.then_some(&**task)) {
                tokens.events.emit(&owner.alloc_id, listener, &message);
            }
        }
        sleep((waited / 10).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
    }
}
