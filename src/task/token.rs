//! One task's kept token: its credential and consumers, connected to Consul, the task and the disk.
//! It outlives the task until the last token is logged out.

use std::convert::Infallible;
use std::future::pending;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::time::sleep;
use tracing::warn;

use super::endpoint;
use super::host::Host;
use super::notifier::{self, RunningProcess, TaskNotifier};
use super::service_watch::watch_services;
use crate::credential::{ConsulIssuer, Credential, JwtSource, RecordFile, Registry, Store, keep_saved};
use crate::delivery::{Delivery, FileWriter, Services, run_gate};
use crate::fault::Fault;
use crate::proxy::{EndpointTask, Registrant};
use crate::secret::Secret;
use crate::state::{
    Consumer, ExtraFile, FILES, Owner, Records, Scope, TOKENS, TaskKind, Token, TokenRecord, TokenSpec,
};
use crate::task_dir::{Gate, IdentityNames, TokenFiles, give_back_si_token};
use crate::time::{Clock, Moment};

/// Nomad writes a JWT within a moment of making the task's directory.
const JWT_DUE_WITHIN: Duration = Duration::from_secs(5);
const START_DUE_WITHIN: Duration = Duration::from_secs(10);

pub struct TaskToken {
    pub spec: Arc<TokenSpec>,
    pub identity: IdentityNames,
    pub delivery: Delivery,
    pub process: OnceLock<RunningProcess>,
    /// For the endpoint, which holds on to its task.
    this: Weak<Self>,
    host: Arc<Host>,
    file: RecordFile<TokenRecord>,
    extra_files: Arc<[ExtraFile]>,
    has_stored_extra_files: AtomicBool,
    close_at: Mutex<Option<Moment>>,
    spare_jwt: Arc<Mutex<Option<Secret>>>,
    is_waiting_for_jwt: AtomicBool,
    has_secrets_on_disk: AtomicBool,
    /// Locked during each write of the task's files. Once it is set, they are the next run's.
    has_released_files: Arc<Mutex<bool>>,
}

impl TaskToken {
    /// Begins to keep a token for a task that has none.
    pub fn open(
        host: &Arc<Host>,
        all: &Registry<Self>,
        record: TokenRecord,
        extra_files: Arc<[ExtraFile]>,
    ) -> Arc<Self> {
        let name = format!("{}-{:08x}.json", record.spec.owner.alloc_id, fastrand::u32(..));
        // A process's record is worth its write only with a token in it. A served task's also holds its gate.
        let is_process = matches!(record.spec.task, TaskKind::Process { .. });
        let saved = is_process.then(|| record.clone());
        Self::spawn(host, all, name, record, saved, extra_files)
    }

    /// Takes up a record of an earlier daemon.
    pub fn resume(
        host: &Arc<Host>,
        all: &Registry<Self>,
        name: String,
        saved: TokenRecord,
        extra_files: Vec<ExtraFile>,
    ) {
        let mut record = saved.clone();
        let has_rebooted = record.boot != host.boot;
        if has_rebooted {
            record.delivery.tokens.after_reboot();
        }
        let token = Self::spawn(host, all, name, record, Some(saved), extra_files.into());
        if has_rebooted {
            token.delivery.task_ended();
        }
        // This claims the last daemon's socket. A failure is reported, and tried again, with the task's files.
        let _ = endpoint::open(host, &token.spec, &token.delivery, token.clone());
    }

    fn spawn(
        host: &Arc<Host>,
        all: &Registry<Self>,
        name: String,
        record: TokenRecord,
        saved: Option<TokenRecord>,
        extra_files: Arc<[ExtraFile]>,
    ) -> Arc<Self> {
        let TokenRecord { spec, delivery, close_at, spare_jwt, .. } = record;
        let is_served = matches!(spec.task, TaskKind::Served { .. });
        let is_waiting_for_jwt = is_served && delivery.tokens.accessors().is_empty();
        let listener = {
            let (host, spec) = (host.clone(), spec.clone());
            move |event| notifier::report(&host, &spec, event)
        };
        let token = Arc::new_cyclic(|this| Self {
            identity: IdentityNames(spec.identity.clone()),
            delivery: Delivery::new(
                delivery,
                spec.splay,
                spec.logout_delay,
                Clock::BOOT,
                fastrand::u64(..),
                listener,
            ),
            spec,
            process: OnceLock::new(),
            this: this.clone(),
            host: host.clone(),
            file: RecordFile::new(host.state_dir.join(TOKENS), name.clone(), saved, host.background.clone()),
            has_stored_extra_files: AtomicBool::new(extra_files.is_empty()),
            extra_files,
            close_at: Mutex::new(close_at),
            spare_jwt: Arc::new(Mutex::new(spare_jwt)),
            is_waiting_for_jwt: AtomicBool::new(is_waiting_for_jwt),
            has_secrets_on_disk: AtomicBool::new(false),
            has_released_files: Arc::default(),
        });
        if token.spec.endpoint.is_some() {
            host.endpoints.add_registrant(token.this.clone());
        }
        all.keep(&host.background, name, token.clone(), token.clone().run());
        token
    }

    /// The name of its record.
    pub fn name(&self) -> &str {
        &self.file.name
    }

    pub fn credential(&self) -> &Credential {
        &self.delivery.credential
    }

    pub fn companion(&self) -> Option<&str> {
        match &self.spec.task {
            TaskKind::Served { companion } => Some(companion),
            TaskKind::Process { .. } => None,
        }
    }

    pub fn is_waiting_for_jwt(&self) -> bool {
        self.is_waiting_for_jwt.load(Relaxed)
    }

    pub fn has_secrets_on_disk(&self) -> bool {
        self.has_secrets_on_disk.load(Relaxed)
    }

    pub fn close_at(&self) -> Option<Moment> {
        *self.close_at.lock()
    }

    /// Sets, or with `None` calls off, the end of a served task's token.
    pub fn set_close_at(&self, moment: Option<Moment>) {
        *self.close_at.lock() = moment;
        self.credential().changed();
    }

    /// The record is gone from the disk, though it has not changed.
    pub fn store_again(&self) {
        self.has_stored_extra_files.store(self.extra_files.is_empty(), Relaxed);
        self.file.forget_content();
        self.credential().changed();
    }

    pub async fn open_endpoint(&self) -> Result<()> {
        let Some(token) = self.this.upgrade().filter(|_| self.spec.endpoint.is_some()) else { return Ok(()) };
        let open = move || {
            // The socket is one of the task's files, which the next run may have by now.
            let has_released_files = token.has_released_files.lock();
            if *has_released_files {
                Ok(())
            } else {
                endpoint::open(&token.host, &token.spec, &token.delivery, token.clone())
            }
        };
        self.host.background.blocking(open).await
    }

    /// Deregistering may take a login after Nomad has removed `secrets/`, so this keeps the latest JWT.
    pub async fn keep_spare_jwt(&self) {
        if self.credential().is_attached(Consumer::Services) {
            let read_jwt = self.jwt_source();
            let _ = self.host.background.blocking(move || read_jwt()).await;
        }
    }

    /// For a process that has ended or never ran. Nomad may start the next run after this.
    pub async fn close(&self) {
        self.keep_spare_jwt().await;
        self.delivery.task_ended();
        let (spec, has_released_files) = (self.spec.clone(), self.has_released_files.clone());
        let release = move || {
            *has_released_files.lock() = true;
            if spec.files.connect {
                // It fails if Nomad has removed the directory, and then there is no next run.
                let _ = give_back_si_token(&spec.dir);
            }
        };
        self.host.background.blocking(release).await
    }

    async fn run(self: Arc<Self>) {
        let is_served = self.companion().is_some();
        let deliver = async {
            tokio::join!(endpoint::close_when_ended(&self.host, &self.spec, &self.delivery), self.deliver())
        };
        tokio::select! {
            biased;
            _ = deliver => {}
            never = keep_saved(self.credential(), &*self) => match never {},
            Some(never) = only_if(is_served, self.close_after_grace()) => match never {},
        }
        self.file.remove().await;
        if self.spec.files.has_extra {
            let path = self.host.state_dir.join(FILES).join(self.name());
            let _ = self.host.background.blocking(|| std::fs::remove_file(path)).await;
        }
    }

    async fn deliver(&self) {
        let (host, spec, credential) = (&*self.host, &*self.spec, self.credential());
        if self.is_waiting_for_jwt() {
            tokio::select! {
                () = self.wait_for_jwt() => self.is_waiting_for_jwt.store(false, Relaxed),
                () = credential.until(|| self.delivery.has_task_ended()) => return,
            }
        }
        self.look_at_secrets_dir();
        let issuer = ConsulIssuer {
            consul: host.consul.clone(),
            counters: host.counters.clone(),
            background: host.background.clone(),
            owner: spec.owner.clone(),
            auth_method: spec.auth_method.clone(),
            scope: Scope::default(),
            jwt: self.jwt_source(),
        };
        let notifier = TaskNotifier { host, spec, delivery: &self.delivery, process: &self.process };
        let (has_services, is_served) =
            (self.delivery.services.has_any_from_job(), self.companion().is_some());
        let services = only_if(has_services, watch_services(host, &spec.owner, &self.delivery));
        let gate = only_if(is_served, run_gate(credential, &self.delivery.files, Gate(&spec.dir)));
        tokio::select! {
            // The watch is in place before the first write, so no overwrite falls between them.
            biased;
            never = self.undo_overwrites() => match never {},
            () = self.delivery.run(&issuer, self, &notifier, &*host.consul) => {}
            Some(never) = services => match never {},
            Some(never) = gate => match never {},
        }
    }

    /// A served task gets its JWT only when Nomad is about to start it, which may be much later.
    async fn wait_for_jwt(&self) {
        let (dir, task) = (&self.spec.dir, &self.spec.dir.task);
        let tell = |listener: &str, message: &str| {
            self.host.events.emit(&self.spec.owner.alloc_id, listener, message)
        };
        let companion = self.companion().unwrap_or_default();
        let mut since = Moment::now();
        let mut has_begun = false;
        let mut is_reported = false;
        loop {
            self.credential().until(|| self.close_at().is_none()).await;
            if self.identity.is_in(dir) {
                return;
            }
            if !has_begun && dir.has("secrets") {
                has_begun = true;
                since = Moment::now();
                is_reported = false;
            }
            let waited = Moment::now().since(since);
            if !is_reported && has_begun && waited > JWT_DUE_WITHIN {
                let message = format!(
                    "Task {task:?} is held because it has no JWT file, so add this:\n{}",
                    self.identity.block()
                );
                tell(companion, &message);
                tell(task, &message);
                is_reported = true;
            } else if !is_reported && waited > START_DUE_WITHIN {
                tell(companion, &not_started(task));
                is_reported = true;
            }
            sleep((waited / 10).clamp(Duration::from_millis(10), Duration::from_secs(1))).await;
        }
    }

    /// The time is in the record, so a daemon that is replaced during the grace period still ends it.
    async fn close_after_grace(&self) -> Infallible {
        let credential = self.credential();
        loop {
            let due = credential.until_some(|| self.close_at()).await;
            tokio::select! {
                biased;
                () = credential.until(|| self.close_at() != Some(due)) => {}
                () = credential.clock.sleep_until(due) => break,
            }
        }
        if !self.delivery.has_task_ended() {
            // With the companion gone for good, nothing else would end Nomad's wait at a closed gate.
            Gate(&self.spec.dir).turn_away();
            self.delivery.task_ended();
        }
        pending().await
    }

    fn look_at_secrets_dir(&self) {
        let is_on_disk = self.spec.dir.has_secrets_on_disk().unwrap_or(false);
        self.has_secrets_on_disk.store(is_on_disk, Relaxed);
        let is_first_token = self.credential().state(|state| state.current.is_none() && !state.is_closed());
        if is_on_disk && is_first_token {
            let message = format!("The Consul token is written to disk: {}", secrets_on_disk_advice());
            self.host.events.emit(&self.spec.owner.alloc_id, &self.spec.owner.task, message);
        }
    }

    async fn undo_overwrites(&self) -> Infallible {
        let watch = match self.host.overwrites.watch(&self.spec.dir) {
            Ok(watch) => watch,
            Err(error) => {
                if !self.delivery.has_task_ended() {
                    warn!("Nomad could overwrite a token unnoticed: {error:#}");
                }
                return pending().await;
            }
        };
        loop {
            watch.next().await;
            self.delivery.files.rewrite(self.credential());
            sleep(Duration::from_millis(50)).await;
        }
    }

    fn jwt_source(&self) -> JwtSource {
        let (spec, identity, spare) = (self.spec.clone(), self.identity.clone(), self.spare_jwt.clone());
        let needs_spare = self.credential().is_attached(Consumer::Services);
        Arc::new(move || match identity.read(&spec.dir, &spec.owner.alloc_id) {
            Ok(jwt) => {
                if needs_spare {
                    *spare.lock() = Some(jwt.text.clone());
                }
                Ok(jwt.text)
            }
            Err(fault) if identity.is_in(&spec.dir) => Err(fault),
            Err(fault) => spare.lock().clone().ok_or(fault),
        })
    }
}

/// Work that few tokens need. It is boxed so that the others hold no room for it, and for them it yields `None`.
fn only_if<F: Future>(is_needed: bool, work: F) -> OptionFuture<Pin<Box<F>>> {
    is_needed.then(|| Box::pin(work)).into()
}

pub fn not_started(task: &str) -> String {
    format!(
        "Task {task:?} has not started yet. A poststart task waits for the main tasks, and gets its token then. Only \
         if the group has no task of this name, correct its name in serve"
    )
}

pub fn secrets_on_disk_advice() -> &'static str {
    if rustix::process::geteuid().is_root() {
        "secrets/ is not a tmpfs, as after a reboot. Replace the allocation with `nomad alloc stop`"
    } else {
        "Nomad keeps secrets/ in memory only if its agent runs as root"
    }
}

impl FileWriter for TaskToken {
    async fn write(&self, token: &Token) -> Result<(), Fault> {
        self.open_endpoint().await.map_err(Fault::of_node)?;
        let (spec, identity, extra) = (self.spec.clone(), self.identity.clone(), self.extra_files.clone());
        let (secret, has_released_files) = (spec.shown(token).clone(), self.has_released_files.clone());
        let write = move || {
            let has_released_files = has_released_files.lock();
            let files = TokenFiles { task: &spec.dir, identity: &identity, spec: spec.files, extra: &extra };
            if *has_released_files { Ok(()) } else { files.write(&secret) }
        };
        self.host.background.blocking(write).await.map_err(Fault::of_node)
    }
}

impl Store for TaskToken {
    async fn save(&self) -> Result<()> {
        // They can be large and never change, so they have a file of their own. It comes before the record.
        if !self.has_stored_extra_files.load(Relaxed) {
            let (dir, name, files) =
                (self.host.state_dir.join(FILES), self.name().to_owned(), self.extra_files.clone());
            let write = move || {
                if dir.join(&name).exists() { Ok(()) } else { Records::open(&dir)?.write(&name, &files) }
            };
            self.host.background.blocking(write).await?;
            self.has_stored_extra_files.store(true, Relaxed);
        }
        let record = TokenRecord {
            boot: self.host.boot.clone(),
            spec: self.spec.clone(),
            delivery: self.delivery.state(),
            close_at: self.close_at(),
            spare_jwt: self.spare_jwt.lock().clone(),
        };
        self.file.save(record).await
    }
}

impl Registrant for TaskToken {
    fn owner(&self) -> &Owner {
        &self.spec.owner
    }

    fn credential(&self) -> &Credential {
        &self.delivery.credential
    }

    fn services(&self) -> &Services {
        &self.delivery.services
    }
}

impl EndpointTask for TaskToken {
    fn is_leaving(&self) -> bool {
        self.close_at().is_some()
    }
}
