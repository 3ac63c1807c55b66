//! The task that runs no process, and keeps the tokens of its siblings on other drivers.
//!
//! ```text
//! prestart   close a gate for each served task, and open or take over its token
//! start      record the task
//! poststart  call off any grace period
//! stop       begin the grace period
//! ```

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::host::Host;
use super::run::{Phase, Run};
use super::spec::Spec;
use super::start_error::StartError;
use super::token::{TaskToken, not_started};
use super::token_spec;
use crate::credential::Registry;
use crate::state::{Listen, RunKind, TaskDir};
use crate::supervisor::Exit;
use crate::task_dir::Gate;
use crate::time::Moment;

/// A driver cannot tell a restart from a final stop, so tokens outlast a companion by this long.
const GRACE: Duration = Duration::from_secs(30);
/// Nomad starts all prestart tasks at once. By now another one has shown itself.
const PRESTART_SHOWS_WITHIN: Duration = Duration::from_millis(250);
/// Nomad loses an event that reaches it after the allocation's last task has ended.
const EVENT_ARRIVES_WITHIN: Duration = Duration::from_secs(1);

pub struct Companion {
    pub run: Arc<Run>,
    tokens: Vec<Arc<TaskToken>>,
    stop_requested: Notify,
}

impl Companion {
    pub async fn start(
        host: &Arc<Host>,
        all: &Registry<TaskToken>,
        spec: &Spec,
    ) -> Result<Arc<Self>, StartError> {
        let tokens = prestart(host, all, spec).await?;
        // A socket has to wait for the task's `secrets/`. An address can be refused now.
        for token in &tokens {
            let listen = token.spec.endpoint.as_ref().map(|endpoint| &endpoint.listen);
            if matches!(listen, Some(Listen::Tcp { .. }))
                && let Err(error) = token.open_endpoint().await
            {
                tokens.iter().for_each(|token| begin_grace(token));
                return Err(error.into());
            }
        }
        join_all(tokens.iter().map(|token| token.credential().save())).await;

        let served = tokens.iter().map(|token| token.spec.dir.task.clone()).collect();
        let run = Run::new(host, spec, RunKind::Companion { served });
        let storing = run.clone();
        let stored = host
            .background
            .blocking(move || storing.store_record().inspect_err(|_| storing.remove_records()));
        if let Err(error) = stored.await {
            tokens.iter().for_each(|token| begin_grace(token));
            return Err(StartError::transient(error));
        }
        Ok(Self::follow(run, tokens))
    }

    /// Begins to follow a companion, whether we started it or an earlier daemon did.
    pub fn follow(run: Arc<Run>, tokens: Vec<Arc<TaskToken>>) -> Arc<Self> {
        let companion = Arc::new(Self { run, tokens, stop_requested: Notify::new() });
        let run = &companion.run;
        if let Some(exit) = run.stored_exit() {
            run.set_phase(Phase::Ended(exit));
        } else if run.record.boot != run.host.boot {
            run.set_phase(Phase::Lost);
        } else {
            companion.poststart();
            let waiting = companion.clone();
            run.host.background.spawn(async move {
                waiting.stop_requested.notified().await;
                waiting.stop().await
            });
        }
        companion
    }

    fn poststart(&self) {
        for token in &self.tokens {
            token.set_close_at(None);
            token.delivery.task_started();
        }
        self.run.set_phase(Phase::Running);
    }

    pub fn request_stop(&self) {
        self.stop_requested.notify_one();
    }

    async fn stop(&self) {
        let mut has_warned = false;
        for token in &self.tokens {
            begin_grace(token);
            let dir = &token.spec.dir;
            // With a typo in `serve`, the real task has no template and fails the allocation before the
            // wait for a JWT could warn. So warn here.
            if token.is_waiting_for_jwt() && dir.path().exists() && !dir.has("secrets") {
                self.run.emit(not_started(&dir.task));
                let refusal = "keeper: the companion has stopped. A poststop task cannot be served, so give it a template on the relay's key _keeper/token";
                let _ = Gate(dir).refuse(refusal);
                has_warned = true;
            }
        }
        if has_warned {
            sleep(EVENT_ARRIVES_WITHIN).await;
        }
        self.run.end_with(Exit::Code { code: 0, oom_killed: false }).await;
    }
}

/// Returns the tokens that this companion keeps. Every check comes before the first is opened.
async fn prestart(host: &Arc<Host>, all: &Registry<TaskToken>, spec: &Spec) -> Result<Vec<Arc<TaskToken>>> {
    let names: BTreeSet<&str> = spec.options.serve.iter().map(|name| &**name).collect();
    let served = Vec::from_iter(names.into_iter().map(|task| sibling(&spec.dir, task)));
    let options = spec.options.consul.clone().unwrap_or_default();
    let is_first_start = served.iter().any(|dir| !dir.has("secrets"));
    if is_first_start {
        sleep(PRESTART_SHOWS_WITHIN).await;
    }
    for dir in &served {
        let task = &dir.task;
        ensure!(
            *dir != spec.dir && task != "alloc",
            "serve: {task:?} cannot be served; name the group's other tasks"
        );
        ensure!(
            !Gate(dir).was_bypassed(),
            "serve: task {task:?} does not start after the companion. Give the companion a lifecycle block with \
             hook = \"prestart\" and sidecar = true; a prestart task cannot be served, so run that one on the keeper driver"
        );
        let prepared = match token_of(all, dir) {
            None => Gate(dir).close(options.endpoint),
            Some(token) if token.companion() == Some(&spec.dir.task) => {
                Gate(dir).write_template(options.endpoint).map(drop)
            }
            Some(_) => Ok(()),
        };
        prepared.with_context(|| format!("serve: task {task:?}"))?;
    }

    let extra_files = token_spec::extra_files(&options);
    let mut tokens = Vec::new();
    for dir in &served {
        let task = &dir.task;
        match token_of(all, dir) {
            None => {
                let record = token_spec::for_served(host, spec, task, &options)?;
                tokens.push(TaskToken::open(host, all, record, extra_files.clone()));
            }
            Some(token) if token.companion() == Some(&spec.dir.task) => {
                token.set_close_at(None);
                tokens.push(token);
            }
            Some(_) => {
                let message =
                    format!("serve: task {task:?} has its token kept already; remove it from this list");
                host.events.emit(&spec.owner.alloc_id, &spec.dir.task, message);
            }
        }
    }
    Ok(tokens)
}

pub fn begin_grace(token: &TaskToken) {
    if token.close_at().is_none() {
        token.set_close_at(Some(Moment::now() + GRACE));
    }
}

pub fn sibling(companion: &TaskDir, task: &str) -> TaskDir {
    TaskDir { alloc_dir: companion.alloc_dir.clone(), task: task.into() }
}

pub fn token_of(all: &Registry<TaskToken>, dir: &TaskDir) -> Option<Arc<TaskToken>> {
    all.find(|token| token.spec.dir == *dir && !token.delivery.has_task_ended())
}
