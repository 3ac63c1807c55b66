//! All the tasks of this node, and the state directory that remembers them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::{RwLock, Semaphore};
use tracing::{debug, warn};

use super::companion::GRACE;
use super::events::Events;
use super::running::{Kind, Phase, TASK_FILE, Task, TaskRecord};
use super::spec::run_key;
use super::tokens::Tokens;
use crate::config::{PluginOptions, Signal};
use crate::consul::{Consul, Settings};
use crate::identity::{Command, Shared};
use crate::metrics::Counters;
use crate::sandbox::{EmptyMountNs, Isolation, Users};
use crate::state::{Lock, Records, TASKS, TOKENS, TooNew, USERS};
use crate::supervisor::{KillPolicy, Request};
use crate::task_dir::{Gate, TaskDir};
use crate::time::Moment;

const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// Half of the threads for file I/O, so that a burst of starts keeps no token waiting.
const SPAWNS: usize = 4;
const AT_ONCE: KillPolicy = KillPolicy { signal: Signal::KILL, timeout: Duration::ZERO };

pub struct Node {
    pub options: PluginOptions,
    pub state_dir: PathBuf,
    pub(super) tokens: Arc<Tokens>,
    pub(super) users: Users,
    pub(super) spawns: Semaphore,
    blank: Mutex<Option<Arc<EmptyMountNs>>>,
    /// By run.
    pub(super) tasks: Mutex<HashMap<String, Arc<Task>>>,
    /// Records that could not be read, and why. They are left as they are.
    pub(super) refused: Mutex<BTreeMap<String, String>>,
    _lock: Lock,
}

impl Node {
    /// Takes up whatever an earlier plugin left, without waiting for Nomad to ask.
    pub fn open(
        options: PluginOptions,
        consul: Settings,
        lock: Lock,
        events: Arc<Events>,
    ) -> Result<Arc<Self>> {
        let state_dir = lock.dir.clone();
        let shared = Arc::new(Shared {
            consul: Consul::new(consul),
            counters: Counters::default(),
            activity: RwLock::default(),
        });
        let node = Arc::new(Self {
            options,
            tokens: Tokens::new(&state_dir, shared, events)?,
            users: Users::open(state_dir.join(USERS))?,
            state_dir,
            spawns: Semaphore::new(SPAWNS),
            blank: Mutex::default(),
            tasks: Mutex::default(),
            refused: Mutex::default(),
            _lock: lock,
        });
        node.resume()?;
        let (probing, tidying) = (node.clone(), node.clone());
        tokio::spawn(async move {
            futures_util::future::join_all(probing.consul().watchers().map(|home| home.probe())).await
        });
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(TIDY_INTERVAL).await;
                tidying.tidy().await;
            }
        });
        Ok(node)
    }

    fn resume(&self) -> Result<()> {
        let refuse = |name: String, error: anyhow::Error| {
            warn!("left alone: {error:#}");
            self.refused.lock().insert(name, format!("{error:#}"));
        };
        for file in self.tokens.records.names()? {
            self.tokens.resume(&file).unwrap_or_else(|error| refuse(file, error));
        }
        for key in Records::open(&self.state_dir.join(TASKS))?.names()? {
            let link = self.tokens.link(&key);
            match link.records().and_then(|records| records.read(TASK_FILE)) {
                Ok(Some(record)) => _ = self.adopt(key, record),
                Ok(None) => _ = std::fs::remove_dir_all(link.0),
                Err(error) => refuse(key, error),
            }
        }
        // A lease that no task claims was opened for a start that never finished. A companion that still
        // runs calls its grace period off again.
        let claimed: HashSet<_> = self
            .tasks
            .lock()
            .values()
            .filter_map(|task| Some(task.lease.as_ref()?.holder.file.clone()))
            .collect();
        for lease in self.tokens.all().into_iter().filter(|lease| !claimed.contains(&lease.holder.file)) {
            let close_at =
                lease.inspect(|machine| machine.ledger().close_at).unwrap_or(Moment::now() + GRACE);
            lease.command(if lease.holder.charter.is_served() {
                Command::CloseAt(Some(close_at))
            } else {
                Command::Close
            });
        }
        Ok(())
    }

    pub fn shared(&self) -> &Shared {
        &self.tokens.shared
    }

    pub fn consul(&self) -> &Consul {
        &self.shared().consul
    }

    /// Made for the first task that needs it, so that a node that cannot make it still serves companions.
    pub(super) fn blank(&self) -> Result<Option<Arc<EmptyMountNs>>> {
        let mut blank = self.blank.lock();
        if blank.is_none() && Isolation::of(&self.options) == Isolation::Full {
            *blank = Some(EmptyMountNs::new()?.into());
        }
        Ok(blank.clone())
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.lock().values().all(|task| task.has_ended())
    }

    pub(super) fn adopt(&self, key: String, record: TaskRecord) -> Arc<Task> {
        let task = Task::attach(record, self.tokens.link(&key), self.tokens.clone());
        self.tasks.lock().insert(key, task.clone());
        task
    }

    pub fn find(&self, id: &str) -> Option<Arc<Task>> {
        self.tasks.lock().get(&run_key(id)).cloned()
    }

    pub(super) fn runs_in(&self, dir: &TaskDir) -> Vec<String> {
        self.tasks
            .lock()
            .iter()
            .filter(|(_, task)| task.record.dir == *dir)
            .map(|(key, _)| key.clone())
            .collect()
    }

    /// Fails for a task of which nothing can be told, so that Nomad starts it afresh.
    pub async fn recover(&self, id: &str) -> Result<()> {
        let refusal = |name: &str| self.refused.lock().get(name).cloned();
        let Some(task) = self.find(id) else {
            bail!(
                refusal(&run_key(id))
                    .unwrap_or_else(|| format!("state_dir {:?} has no record of this task", self.state_dir))
            );
        };
        if task.known_phase().await == Phase::Lost {
            bail!("the task is gone and left no exit status, as after a reboot");
        }
        if let Kind::Process { token_file: Some(file), .. } = &task.record.kind
            && let Some(reason) = refusal(file)
        {
            let message = format!("The Consul token is no longer kept, so restart this task: {reason}");
            self.tokens.events.emit(&task.record.owner.alloc_id, &task.record.dir.task, message);
        }
        debug!(task = task.record.dir.task, alloc_id = task.record.owner.alloc_id, "recovered");
        Ok(())
    }

    pub async fn destroy(self: &Arc<Self>, id: &str) {
        self.destroy_run(&run_key(id)).await;
    }

    pub(super) async fn destroy_run(self: &Arc<Self>, key: &str) {
        let link = self.tokens.link(key);
        let Some(task) = self.tasks.lock().get(key).cloned() else {
            // Nomad is about to start a task again whose record we refused, and two must not run.
            let _ = link.ask(&Request::Stop(AT_ONCE), Duration::from_secs(5)).await;
            return;
        };
        if let Err(error) = task.stop(AT_ONCE).await {
            return warn!(
                task = task.record.dir.task,
                alloc_id = task.record.owner.alloc_id,
                "cannot destroy: {error:#}"
            );
        }
        self.tasks.lock().remove(key);
        if let Kind::Companion { served } = &task.record.kind {
            tokio::spawn(
                self.clone()
                    .turn_away(task.record.dir.clone(), served.iter().map(|one| one.dir.clone()).collect()),
            );
        }
        crate::blocking(move || {
            if let Kind::Process { cgroup: Some(cgroup), .. } = &task.record.kind {
                cgroup.tidy();
            }
            // The record goes first: without it, a crash here leaves only a directory for the next plugin to remove.
            let _ = std::fs::remove_file(link.0.join(TASK_FILE));
            let _ = std::fs::remove_dir_all(link.0);
        })
        .await;
    }

    /// Unless the companion comes back, nothing else would end Nomad's wait at a closed gate.
    async fn turn_away(self: Arc<Self>, companion: TaskDir, served: Vec<TaskDir>) {
        tokio::time::sleep(GRACE).await;
        if self.runs_in(&companion).is_empty() {
            served.iter().for_each(|dir| Gate(dir).turn_away());
        }
    }

    /// Ends what Nomad has forgotten: it removes a task's directory only when the task is over.
    async fn tidy(self: &Arc<Self>) {
        let dirs: Vec<_> =
            self.tasks.lock().iter().map(|(key, task)| (key.clone(), task.record.dir.path())).collect();
        let node = self.clone();
        let forgotten = crate::blocking(move || {
            crate::sys::return_free_memory();
            node.users.collect();
            node.refused.lock().retain(|name, _| {
                [TOKENS, TASKS].iter().any(|part| node.state_dir.join(part).join(name).exists())
            });
            dirs.into_iter().filter(|(_, dir)| matches!(dir.try_exists(), Ok(false))).collect::<Vec<_>>()
        });
        for (key, _) in forgotten.await {
            self.destroy_run(&key).await;
        }
    }
}

/// Fails if the directory holds a record of a later release. It takes no lock and changes nothing.
pub fn check_state(state_dir: &Path) -> Result<()> {
    let names =
        |part| Records::open(&state_dir.join(part)).and_then(|records| records.names()).unwrap_or_default();
    let tokens = names(TOKENS).into_iter().map(|file| (state_dir.join(TOKENS), file));
    let tasks = names(TASKS).into_iter().map(|run| (state_dir.join(TASKS).join(run), TASK_FILE.to_owned()));
    for (dir, file) in tokens.chain(tasks) {
        match Records::open(&dir).and_then(|records| records.read::<IgnoredAny>(&file)) {
            Err(error) if error.is::<TooNew>() => return Err(error),
            _ => {}
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::formats::assert_records_open;

    #[test]
    fn released_records_open_whole() {
        assert_records_open::<crate::task::tenant::TokenRecord>("token");
        assert_records_open::<TaskRecord>("task");
        assert_records_open::<crate::supervisor::Exit>("exit");
        assert_records_open::<KillPolicy>("stop");
    }
}
