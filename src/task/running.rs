//! A task that has been started: waiting for it, signalling it and stopping it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::charter::Charter;
use super::companion;
use super::exec::Session;
use super::link::{ANSWER_TIMEOUT, Link};
use super::tenant::move_out;
use super::tokens::{Lease, Tokens};
use crate::config::Signal;
use crate::consul::Owner;
use crate::identity::Command;
use crate::sandbox::{Cgroup, Meter, Usage};
use crate::supervisor::{EXIT_FILE, Exit, KillPolicy, Reply, Request};
use crate::task_dir::TaskDir;

pub const TASK_FILE: &str = "task.json";
const STOP_FILE: &str = "stop.json";
/// With Consul away the process is stopped all the same, and its services go when Consul is back.
const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(5);
/// A signal this soon after a new JWT is taken to be the identity's own `change_mode`.
const AFTER_RENEWAL: Duration = Duration::from_secs(1);

/// `tasks/<id>/task.json`
#[derive(Serialize, Deserialize)]
pub struct TaskRecord {
    pub boot: String,
    pub owner: Owner,
    pub dir: TaskDir,
    pub kind: Kind,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Process { token_file: Option<String>, cgroup: Option<Cgroup>, deregister_delay: Duration },
    Companion { served: Vec<Charter> },
}

#[derive(Clone, PartialEq)]
pub(super) enum Phase {
    Unknown,
    Running,
    Ended(Exit),
    /// The supervisor is gone and left no record.
    Lost,
}

pub struct Task {
    pub(super) record: TaskRecord,
    pub(super) link: Link,
    pub(super) lease: Option<Arc<Lease>>,
    tokens: Arc<Tokens>,
    phase: watch::Sender<Phase>,
    companion_stopped: Notify,
    attached: std::time::SystemTime,
    has_advised: AtomicBool,
    /// Opened when Nomad first asks for statistics, which it may never do.
    meter: Mutex<Option<Meter>>,
}

impl Task {
    /// Begins to follow a task, whether we started it or an earlier plugin did.
    pub(super) fn attach(record: TaskRecord, link: Link, tokens: Arc<Tokens>) -> Arc<Self> {
        let lease = match &record.kind {
            Kind::Process { token_file: Some(file), .. } => tokens.get(file),
            _ => None,
        };
        let task = Arc::new(Self {
            record,
            link,
            lease,
            tokens,
            phase: watch::Sender::new(Phase::Unknown),
            companion_stopped: Notify::new(),
            attached: std::time::SystemTime::now(),
            has_advised: AtomicBool::new(false),
            meter: Mutex::default(),
        });
        tokio::spawn(task.clone().follow());
        task
    }

    async fn follow(self: Arc<Self>) {
        let exit = match &self.record.kind {
            Kind::Process { cgroup, .. } => self.follow_process(cgroup.clone()).await,
            Kind::Companion { served } => self.follow_companion(served).await,
        };
        self.phase.send_replace(exit.map_or(Phase::Lost, Phase::Ended));
    }

    async fn follow_process(self: &Arc<Self>, cgroup: Option<Cgroup>) -> Option<Exit> {
        let exit = loop {
            match self.follow_supervisor().await {
                Ok(told) => break self.recorded_exit().or(told),
                Err(error) => {
                    warn!(task = self.record.dir.task, alloc_id = self.record.owner.alloc_id, "{error:#}")
                }
            }
            sleep(Duration::from_secs(1)).await;
        };
        // Only if the supervisor was lost can anything be left. A later run may have the cgroup by now.
        let was_running = *self.phase.borrow() == Phase::Running;
        if let Some(cgroup) = cgroup.filter(|_| was_running && exit.is_none()) {
            let _ = crate::blocking(move || cgroup.empty()).await.inspect_err(|error| warn!("{error:#}"));
        }
        if let Some(lease) = &self.lease {
            move_out(lease).await;
        }
        exit
    }

    /// Ends when the supervisor has, with the exit if it told us.
    async fn follow_supervisor(self: &Arc<Self>) -> Result<Option<Exit>> {
        let Some(connection) = self.link.send(&Request::Watch)? else { return Ok(None) };
        let mut told = None;
        while let Some((reply, _)) = connection.next().await? {
            if let Reply::Exited(exit) = reply {
                told = Some(exit);
                continue;
            }
            self.phase.send_replace(Phase::Running);
            self.command(Command::Started);
            // Nomad takes minutes to repeat a stop that the last plugin did not finish.
            if let Ok(Some(ending)) = self.link.records()?.read(STOP_FILE) {
                let task = self.clone();
                tokio::spawn(async move { task.stop(ending).await });
            }
        }
        Ok(told)
    }

    async fn follow_companion(&self, served: &[Charter]) -> Option<Exit> {
        let recorded = self.recorded_exit();
        if recorded.is_some() || self.record.boot != self.tokens.boot {
            return recorded;
        }
        self.phase.send_replace(Phase::Running);
        let name = &self.record.dir.task;
        tokio::select! {
            () = companion::serve(name, served, &self.tokens) => self.companion_stopped.notified().await,
            () = self.companion_stopped.notified() => {}
        }
        companion::withdraw(name, served, &self.tokens).await;
        let exit = Exit::Code { code: 0, oom_killed: false };
        let _ = self.write(EXIT_FILE, exit.clone()).await;
        Some(exit)
    }

    fn recorded_exit(&self) -> Option<Exit> {
        let read = self.link.records().ok()?.read(EXIT_FILE);
        read.unwrap_or_else(|error| Some(Exit::Failed(format!("the exit status is not known: {error:#}"))))
    }

    async fn write(&self, file: &'static str, record: impl Serialize + Send + 'static) -> Result<()> {
        let link = self.link.clone();
        crate::blocking(move || link.records()?.write(file, &record)).await
    }

    fn command(&self, command: Command) {
        self.lease.iter().for_each(|lease| lease.command(command.clone()));
    }

    async fn phase_when(&self, is_awaited: impl FnMut(&Phase) -> bool) -> Phase {
        self.phase.subscribe().wait_for(is_awaited).await.expect("we hold the sender").clone()
    }

    pub(super) async fn known_phase(&self) -> Phase {
        self.phase_when(|phase| *phase != Phase::Unknown).await
    }

    pub(super) fn has_ended(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Ended(_) | Phase::Lost)
    }

    pub async fn wait(&self) -> Exit {
        // After its own restart, Nomad writes its token over ours and then calls this.
        self.command(Command::Rewrite);
        match self.phase_when(|phase| matches!(phase, Phase::Ended(_) | Phase::Lost)).await {
            Phase::Ended(exit) => exit,
            _ => Exit::Failed("the task's supervisor was killed, so the exit status is not known".into()),
        }
    }

    /// A companion has no process, and ignores the signals meant for its whole allocation.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.advise_on_identity();
        self.link.ask(&Request::Signal(signal), ANSWER_TIMEOUT).await.map(drop)
    }

    /// Ends when the task has.
    pub async fn stop(&self, ending: KillPolicy) -> Result<()> {
        self.advise_on_identity();
        let ended = self.phase_when(|phase| matches!(phase, Phase::Ended(_) | Phase::Lost));
        let end = async {
            match &self.record.kind {
                Kind::Process { deregister_delay, .. } => {
                    self.deregister(ending, *deregister_delay).await;
                    self.link.ask(&Request::Stop(ending), ANSWER_TIMEOUT).await?;
                }
                Kind::Companion { .. } => self.companion_stopped.notify_one(),
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = ended => Ok(()),
            failed = end => failed,
        }
    }

    async fn deregister(&self, ending: KillPolicy, delay: Duration) {
        let has_services =
            |lease: &&Arc<Lease>| !lease.holder.charter.services.is_empty() && !ending.timeout.is_zero();
        let Some(lease) = self.lease.as_ref().filter(has_services) else { return };
        let _ = self.write(STOP_FILE, ending).await.inspect_err(|error| warn!("{error:#}"));
        lease.command(Command::Stopping);
        let _ =
            timeout(DEREGISTER_TIMEOUT, lease.until(|machine| (!machine.ledger().advertised).then_some(())))
                .await;
        sleep(delay).await;
    }

    /// A driver is not told of the identity's `change_mode`, but can see it at work.
    fn advise_on_identity(&self) {
        let Some(lease) = self.lease.as_ref().filter(|_| !self.has_advised.load(Relaxed)) else { return };
        let Charter { identity, dir, .. } = &lease.holder.charter;
        let Ok((name, _, file)) = identity.file(dir) else { return };
        // Nomad also writes the file at the task's start and at its own.
        let renewed = file.modified().ok().filter(|written| *written > self.attached + 3 * AFTER_RENEWAL);
        if renewed.is_some_and(|written| written.elapsed().is_ok_and(|age| age < AFTER_RENEWAL)) {
            self.has_advised.store(true, Relaxed);
            lease.holder.emit(format!(
                "Nomad signalled or restarted this task as its JWT was renewed, but its Consul token is the same. If identity \
                 {name:?} has a change_mode, remove it, and set change_mode in the task's config {{ consul {{ }} }} block"
            ));
        }
    }

    pub async fn exec(&self, argv: Vec<String>, tty: bool) -> Result<Session> {
        if let Kind::Companion { .. } = self.record.kind {
            bail!("a companion has no process to run a command in; name one of the tasks that it serves");
        }
        let current = |lease: &Arc<Lease>| {
            lease.inspect(|machine| {
                Some(lease.holder.charter.variables(&machine.ledger().current.as_ref()?.token))
            })
        };
        Session::open(&self.link, argv, tty, self.lease.as_ref().and_then(current).unwrap_or_default()).await
    }

    /// `None` if it cannot be told.
    pub async fn usage(&self) -> Option<Usage> {
        match &self.record.kind {
            Kind::Companion { .. } => Some(Usage::default()),
            Kind::Process { cgroup: Some(cgroup), .. } => {
                let mut meter = self.meter.lock();
                *meter = meter.take().or_else(|| Meter::open(cgroup).ok());
                meter.as_mut()?.read()
            }
            Kind::Process { .. } => match self.link.ask(&Request::Usage, ANSWER_TIMEOUT).await {
                Ok(Some(Reply::Usage(usage))) => Some(usage),
                _ => None,
            },
        }
    }
}
