//! All the tasks of this node: finding, starting, recovering and forgetting them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::{debug, warn};

use super::companion::{self, Companion};
use super::exec::Session;
use super::host::Host;
use super::host_file_watch::watch_host_files;
use super::process::Process;
use super::run::{Phase, Run};
use super::spec::{Spec, run_key};
use super::start_error::StartError;
use super::status::OtherTask;
use super::supervisor_client::SupervisorClient;
use super::token::TaskToken;
use crate::config::{Role, Signal};
use crate::credential::{Area, Kept, Registry, Store};
use crate::sandbox::Usage;
use crate::state::{FILES, Owner, Records, RunKind, Saved, SavedTask, TOKENS, TaskDir, TaskRecord};
use crate::supervisor::{Exit, KillPolicy, Request};

const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// For a supervisor to start its process, or to end after it has killed it. Only a hung one takes this long.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(60);
const KILL_AT_ONCE: KillPolicy = KillPolicy { signal: Signal::KILL, timeout: Duration::ZERO };

#[derive(Clone)]
pub enum Task {
    Process(Arc<Process>),
    Companion(Arc<Companion>),
}

impl Task {
    fn run(&self) -> &Arc<Run> {
        match self {
            Self::Process(process) => &process.run,
            Self::Companion(companion) => &companion.run,
        }
    }

    fn token(&self) -> Option<&Arc<TaskToken>> {
        match self {
            Self::Process(process) => process.token.as_ref(),
            Self::Companion(_) => None,
        }
    }

    pub async fn wait(&self) -> Exit {
        // After its own restart, Nomad writes its token over ours and then calls this.
        if let Some(token) = self.token() {
            token.delivery.files.rewrite(&token.delivery.credential);
        }
        match self.run().phase_when(Phase::is_over).await {
            Phase::Ended(exit) => exit,
            _ => Exit::Failed("the task's supervisor was killed, so the exit status is not known".into()),
        }
    }

    /// A companion has no process, and ignores the signals meant for its whole allocation.
    pub async fn signal(&self, signal: Signal) -> Result<()> {
        match self {
            Self::Process(process) => process.signal(signal).await,
            Self::Companion(_) => Ok(()),
        }
    }

    /// Ends when the task has.
    pub async fn stop(&self, policy: KillPolicy) -> Result<()> {
        let ask_and_wait = async {
            match self {
                Self::Process(process) => process.stop(policy).await?,
                Self::Companion(companion) => companion.request_stop(),
            }
            tokio::time::sleep(policy.timeout + SUPERVISOR_TIMEOUT).await;
            bail!("the task outlives SIGKILL; look for a hung file system")
        };
        tokio::select! {
            biased;
            _ = self.run().phase_when(Phase::is_over) => Ok(()),
            failed = ask_and_wait => failed,
        }
    }

    pub async fn exec(&self, argv: Vec<String>, tty: bool) -> Result<Session> {
        match self {
            Self::Process(process) => process.exec(argv, tty).await,
            Self::Companion(_) => {
                bail!("a companion has no process to run a command in; name one of the tasks that it serves")
            }
        }
    }

    /// `None` if it cannot be told.
    pub async fn usage(&self) -> Option<Usage> {
        match self {
            Self::Process(process) => process.usage().await,
            Self::Companion(_) => Some(Usage::default()),
        }
    }
}

pub struct Node {
    host: Arc<Host>,
    tokens: Registry<TaskToken>,
    /// By the key of their run.
    tasks: Mutex<HashMap<String, Task>>,
    /// Two starts of one task take turns. Nomad repeats a start whose answer it did not get.
    start_locks: Mutex<HashMap<TaskDir, Arc<tokio::sync::Mutex<()>>>>,
    /// Records that could not be read, and why. They are left as they are.
    refused: Mutex<BTreeMap<PathBuf, String>>,
}

// ---- Taking up what an earlier daemon left, without waiting for Nomad to ask

impl Node {
    pub fn open(host: Arc<Host>, saved: Saved) -> Arc<Self> {
        let node = Arc::new(Self {
            host,
            tokens: Registry::default(),
            tasks: Mutex::default(),
            start_locks: Mutex::default(),
            refused: Mutex::default(),
        });
        // Before any supervisor is asked to look at those files, so that no change falls in between.
        let watching = node.clone();
        watch_host_files(&node.host.background, move || watching.supervisors());
        for (path, error) in saved.refused {
            node.refuse(path, &error);
        }
        for (name, token) in saved.tokens {
            TaskToken::resume(&node.host, &node.tokens, name, token.record, token.extra_files);
        }
        let mut claimed = HashSet::new();
        for (key, task) in saved.tasks {
            let run_dir = node.host.run_dir(&key);
            match task.map(|task| node.resume(key, task)) {
                Some(Ok(tokens)) => claimed.extend(tokens),
                Some(Err(error)) => node.refuse(run_dir, &error),
                None => _ = std::fs::remove_dir_all(run_dir),
            }
        }
        node.close_unclaimed(&claimed);
        node.remove_orphaned_files();

        let tidying = node.clone();
        node.host.background.spawn(async move {
            loop {
                tokio::time::sleep(TIDY_INTERVAL).await;
                tidying.tidy().await;
            }
        });
        node
    }

    fn refuse(&self, path: PathBuf, error: &anyhow::Error) {
        warn!("left alone: {error:#}");
        self.refused.lock().insert(path, format!("{error:#}"));
    }

    /// Returns the names of the tokens that the task goes on with.
    fn resume(&self, key: String, SavedTask { record, served }: SavedTask) -> Result<Vec<String>> {
        let has_rebooted = record.boot != self.host.boot;
        if has_rebooted {
            remount_secrets(&record);
        }
        let run = Run::of_record(&self.host, key, record);
        let mut tokens = Vec::new();
        let task = match run.record.kind.clone() {
            RunKind::Process(record) => {
                let token = record.token_file.as_ref().and_then(|name| self.tokens.get(name));
                if let Some(name) = &record.token_file
                    && let Some(reason) =
                        self.refused.lock().get(&self.host.state_dir.join(TOKENS).join(name))
                {
                    run.emit(format!("The Consul token is no longer kept, so restart this task: {reason}"));
                }
                tokens.extend(token.clone());
                let supervisor = SupervisorClient::open(&run.dir)?;
                Task::Process(Process::follow(run, record.deregister_delay, supervisor, token))
            }
            RunKind::Companion { served: names } => {
                if !has_rebooted && run.stored_exit().is_none() {
                    for saved in served {
                        if companion::token_of(&self.tokens, &saved.record.spec.dir).is_none() {
                            TaskToken::open(&self.host, &self.tokens, saved.record, saved.extra_files.into());
                        }
                    }
                    for name in names {
                        let token =
                            companion::token_of(&self.tokens, &companion::sibling(&run.record.dir, &name));
                        tokens.extend(token.filter(|token| token.companion() == Some(&run.record.dir.task)));
                    }
                }
                Task::Companion(Companion::follow(run, tokens.clone()))
            }
        };
        self.tasks.lock().insert(task.run().key.clone(), task);
        Ok(tokens.iter().map(|token| token.name().to_owned()).collect())
    }

    /// Such a token belongs to a start that never finished, or to a task that has ended.
    fn close_unclaimed(&self, claimed: &HashSet<String>) {
        for token in self.tokens.all().iter().filter(|token| !claimed.contains(token.name())) {
            if token.companion().is_some() {
                companion::begin_grace(token);
                token.delivery.task_started();
            } else {
                token.delivery.task_ended();
            }
        }
    }

    /// A crash can leave a token's `file` blocks without its record.
    fn remove_orphaned_files(&self) {
        let Ok(files) = Records::open(&self.host.state_dir.join(FILES)) else { return };
        for name in files.names().unwrap_or_default() {
            if !self.host.state_dir.join(TOKENS).join(&name).exists() {
                files.remove(&name);
            }
        }
    }
}

/// We run before Nomad restores its allocations, so their `secrets/` are still empty.
fn remount_secrets(record: &TaskRecord) {
    let mut dirs = vec![record.dir.clone()];
    if let RunKind::Companion { served } = &record.kind {
        dirs.extend(served.iter().map(|task| companion::sibling(&record.dir, task)));
    }
    for dir in dirs {
        // If it fails, the task gets an event when its token is written.
        if let Err(error) = dir.remount_secrets() {
            debug!(task = dir.task, "secrets/ stays as it is: {error:#}");
        }
    }
}

// ---- What Nomad asks for

impl Node {
    pub fn find(&self, id: &str) -> Option<Task> {
        self.tasks.lock().get(&run_key(id)).cloned()
    }

    pub async fn start(&self, spec: Spec) -> Result<(), StartError> {
        let lock = self.start_locks.lock().entry(spec.dir.clone()).or_default().clone();
        let _turn = lock.lock().await;
        let key = run_key(&spec.id);
        if let Some(task) = self.find(&spec.id)
            && task.run().phase_when(|phase| *phase != Phase::Unknown).await != Phase::Lost
        {
            return self.until_started(&task).await;
        }
        // An agent that died during a start never heard of that run, and two must not run.
        for earlier in self.all_tasks().iter().filter(|task| task.run().record.dir == spec.dir) {
            self.destroy_task(earlier).await.map_err(StartError::transient)?;
        }
        let task = match spec.options.role()? {
            Role::Companion => Task::Companion(Companion::start(&self.host, &self.tokens, &spec).await?),
            Role::Process { command } => {
                let command = command.to_owned();
                Task::Process(Process::start(&self.host, &self.tokens, spec, command).await?)
            }
        };
        self.tasks.lock().insert(key, task.clone());
        self.until_started(&task).await
    }

    /// Nomad destroys no task whose start has failed, so that is done here.
    async fn until_started(&self, task: &Task) -> Result<(), StartError> {
        let answered = task.run().phase_when(|phase| *phase == Phase::Running || phase.is_over());
        let error = match timeout(SUPERVISOR_TIMEOUT, answered).await {
            Ok(Phase::Ended(Exit::Failed(reason))) => StartError::from_message(reason),
            Ok(Phase::Lost) => StartError::Transient("the task's supervisor was killed as it started".into()),
            Ok(_) => return Ok(()),
            Err(_) => {
                StartError::Transient("the task's supervisor hangs; look for a hung file system".into())
            }
        };
        self.destroy_task(task).await.unwrap_or_else(|error| task.run().warn(&error));
        Err(error)
    }

    /// Fails for a task of which nothing can be told, so that Nomad starts it afresh. It does not wait for
    /// the supervisor to answer, as one that hangs would hold up the agent's start.
    pub async fn recover(&self, id: &str) -> Result<()> {
        let Some(task) = self.find(id) else {
            let unknown = format!("state_dir {:?} has no record of this task", self.host.state_dir);
            let refusal = self.refused.lock().get(&self.host.run_dir(&run_key(id))).cloned();
            return Err(anyhow!(refusal.unwrap_or(unknown)));
        };
        let run = task.run();
        if timeout(SUPERVISOR_TIMEOUT, run.phase_when(|phase| *phase != Phase::Unknown)).await
            == Ok(Phase::Lost)
        {
            bail!("the task is gone and left no exit status, as after a reboot");
        }
        if let Task::Process(process) = &task {
            process.recovered();
        }
        debug!(task = run.record.dir.task, alloc_id = run.record.owner.alloc_id, "recovered");
        Ok(())
    }

    pub async fn destroy(&self, id: &str) {
        if let Some(task) = self.find(id) {
            return self.destroy_task(&task).await.unwrap_or_else(|error| task.run().warn(&error));
        }
        // Nomad is about to start a task again whose record we refused, and two must not run.
        if let Ok(supervisor) = SupervisorClient::open(&self.host.run_dir(&run_key(id))) {
            let _ = supervisor.ask(&Request::Stop(KILL_AT_ONCE), Duration::from_secs(5)).await;
        }
    }

    async fn destroy_task(&self, task: &Task) -> Result<()> {
        task.stop(KILL_AT_ONCE).await.context("cannot destroy the task")?;
        self.tasks.lock().remove(&task.run().key);
        let task = task.clone();
        let remove = move || {
            if let Task::Process(process) = &task {
                process.tidy_cgroup();
            }
            task.run().remove_records();
        };
        self.host.background.blocking(remove).await;
        Ok(())
    }

    /// Ends what Nomad has forgotten: it removes a task's directory only when the task is over.
    async fn tidy(self: &Arc<Self>) {
        self.start_locks.lock().retain(|_, lock| Arc::strong_count(lock) > 1);
        let (node, mut tasks) = (self.clone(), self.all_tasks());
        let forgotten = self.host.background.blocking(move || {
            crate::sys::return_free_memory();
            node.host.users.collect();
            node.refused.lock().retain(|path, _| path.exists());
            tasks.retain(|task| matches!(task.run().record.dir.path().try_exists(), Ok(false)));
            tasks
        });
        for task in forgotten.await {
            let node = self.clone();
            self.host.background.spawn(async move { node.destroy_task(&task).await });
        }
    }

    fn supervisors(&self) -> Vec<Arc<SupervisorClient>> {
        let of_task = |task| match task {
            Task::Process(process) => Some(process.supervisor.clone()),
            Task::Companion(_) => None,
        };
        self.running_tasks().into_iter().filter_map(of_task).collect()
    }

    fn all_tasks(&self) -> Vec<Task> {
        self.tasks.lock().values().cloned().collect()
    }

    fn running_tasks(&self) -> Vec<Task> {
        self.all_tasks().into_iter().filter(|task| !task.run().phase().is_over()).collect()
    }
}

// ---- What the daemon and its operator ask

impl Node {
    /// Without those of served tasks that Nomad has yet to start.
    pub fn kept_tokens(&self) -> Vec<Arc<dyn Kept>> {
        let started = self.tokens.all().into_iter().filter(|token| !token.is_waiting_for_jwt());
        started.map(|token| token as Arc<dyn Kept>).collect()
    }

    pub fn other_tasks(&self) -> Vec<OtherTask> {
        let mut others = Vec::new();
        for task in self.running_tasks().iter().filter(|task| task.token().is_none()) {
            let is_companion = matches!(task, Task::Companion(_));
            others.push(OtherTask { owner: Owner::clone(&task.run().record.owner), is_companion });
        }
        others.sort_by(|a, b| a.owner.cmp(&b.owner));
        others
    }

    pub fn refused_records(&self) -> Vec<String> {
        self.refused.lock().values().cloned().collect()
    }

    pub fn holds_nothing(&self) -> bool {
        self.tokens.all().is_empty() && self.running_tasks().is_empty() && self.unstored_records() == 0
    }

    pub fn unstored_records(&self) -> usize {
        let tokens = self.tokens.all();
        let unstored_tokens =
            tokens.iter().filter(|token| token.delivery.credential.fault(Area::Store).is_some());
        unstored_tokens.count()
            + self.all_tasks().iter().filter(|task| task.run().has_unstored_exit()).count()
    }

    /// The processes whose supervisor's socket was deleted. A later daemon would not find them.
    pub fn unrecoverable_tasks(&self) -> usize {
        let is_unrecoverable =
            |task: &&Task| matches!(task, Task::Process(process) if process.supervisor.is_unlinked());
        self.running_tasks().iter().filter(is_unrecoverable).count()
    }

    /// Writes every record again, after the state directory was deleted.
    pub async fn store_again(&self) -> Result<()> {
        self.tokens.all().iter().for_each(|token| token.store_again());
        let (host, tasks) = (self.host.clone(), self.all_tasks());
        let store = move || {
            host.users.store_again();
            tasks.iter().try_for_each(|task| task.run().store_record())
        };
        self.host.background.blocking(store).await
    }

    /// Stores what has changed since the last save. For a daemon that has stopped its work.
    pub async fn save_all(&self) {
        let tokens = self.tokens.all();
        for saved in futures_util::future::join_all(tokens.iter().map(|token| token.save())).await {
            saved.unwrap_or_else(|error| warn!("a token may leak: {error:#}"));
        }
    }
}
