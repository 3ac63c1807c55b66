//! What a process and a companion have in common: one run of a task, its record and its exit.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use serde::Serialize;
use tokio::sync::watch;
use tracing::warn;

use super::host::Host;
use super::spec::{Spec, run_key};
use crate::state::{Records, RunKind, TASK_FILE, TaskRecord};
use crate::supervisor::{EXIT_FILE, Exit};

const STORE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, PartialEq)]
pub enum Phase {
    /// We have yet to look for the supervisor.
    Unknown,
    /// The supervisor is there, and has yet to answer.
    Found,
    Running,
    Ended(Exit),
    /// The supervisor is gone and left no record.
    Lost,
}

impl Phase {
    pub fn is_over(&self) -> bool {
        matches!(self, Self::Ended(_) | Self::Lost)
    }
}

pub struct Run {
    pub key: String,
    pub record: TaskRecord,
    /// In the state directory.
    pub dir: PathBuf,
    pub host: Arc<Host>,
    phase: watch::Sender<Phase>,
    has_unstored_exit: AtomicBool,
    /// Locked during each write. Once it is set, a write that was on its way does nothing.
    is_removed: Mutex<bool>,
}

impl Run {
    pub fn new(host: &Arc<Host>, spec: &Spec, kind: RunKind) -> Arc<Self> {
        let record =
            TaskRecord { boot: host.boot.clone(), owner: spec.owner.clone(), dir: spec.dir.clone(), kind };
        Self::of_record(host, run_key(&spec.id), record)
    }

    pub fn of_record(host: &Arc<Host>, key: String, record: TaskRecord) -> Arc<Self> {
        Arc::new(Self {
            dir: host.run_dir(&key),
            key,
            record,
            host: host.clone(),
            phase: watch::Sender::new(Phase::Unknown),
            has_unstored_exit: AtomicBool::new(false),
            is_removed: Mutex::new(false),
        })
    }

    pub fn emit(&self, message: impl Into<String>) {
        self.host.events.emit(&self.record.owner.alloc_id, &self.record.dir.task, message);
    }

    pub fn warn(&self, error: &anyhow::Error) {
        warn!(task = self.record.dir.task, alloc_id = self.record.owner.alloc_id, "{error:#}");
    }

    pub fn phase(&self) -> Phase {
        self.phase.borrow().clone()
    }

    pub fn set_phase(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    pub async fn phase_when(&self, is_awaited: impl FnMut(&Phase) -> bool) -> Phase {
        self.phase.subscribe().wait_for(is_awaited).await.expect("we hold the sender").clone()
    }

    /// Blocks.
    pub fn store_record(&self) -> Result<()> {
        let is_removed = self.is_removed.lock();
        if *is_removed {
            return Ok(());
        }
        if !self.dir.exists() {
            std::fs::create_dir(&self.dir).with_context(|| format!("cannot create {:?}", self.dir))?;
        }
        Records::open(&self.dir)?.write(TASK_FILE, &self.record)
    }

    /// Blocks.
    pub fn remove_records(&self) {
        *self.is_removed.lock() = true;
        // Without its record, a directory that a crash leaves here is removed by the next daemon.
        let _ = std::fs::remove_file(self.dir.join(TASK_FILE));
        let _ = std::fs::remove_dir_all(&self.dir);
    }

    pub async fn store(
        self: &Arc<Self>,
        file: &'static str,
        record: impl Serialize + Send + 'static,
    ) -> Result<()> {
        let run = self.clone();
        let write = move || {
            let is_removed = run.is_removed.lock();
            if *is_removed { Ok(()) } else { Records::open(&run.dir)?.write(file, &record) }
        };
        self.host.background.blocking(write).await
    }

    pub fn stored_exit(&self) -> Option<Exit> {
        match Records::open(&self.dir).ok()?.read(EXIT_FILE) {
            Ok(exit) => exit,
            Err(error) => Some(Exit::Failed(format!("the exit status is not known: {error:#}"))),
        }
    }

    pub fn has_unstored_exit(&self) -> bool {
        self.has_unstored_exit.load(Relaxed)
    }

    /// Ends the run with an exit that is not on disk yet. Nomad hears of it even if it cannot be stored,
    /// and we keep trying until there is room or Nomad has destroyed the task.
    pub async fn end_with(self: &Arc<Self>, exit: Exit) {
        let mut stored = self.store(EXIT_FILE, exit.clone()).await;
        self.set_phase(Phase::Ended(exit.clone()));
        while stored.is_err() {
            self.has_unstored_exit.store(true, Relaxed);
            tokio::time::sleep(STORE_RETRY_INTERVAL).await;
            stored = self.store(EXIT_FILE, exit.clone()).await;
        }
        self.has_unstored_exit.store(false, Relaxed);
    }
}
