//! The task that runs a program.
//!
//! ```text
//! prestart   check all that can be checked, log in, write the files
//! start      record the task, then start its supervisor, sandbox and process
//! poststart  register the services, and tell the process of each new token
//! stop       deregister, end the process, log out
//! ```

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};

use super::exec::Session;
use super::host::Host;
use super::notifier::{RunningProcess, variables};
use super::run::{Phase, Run};
use super::spec::Spec;
use super::start_error::StartError;
use super::supervisor_client::{self, ANSWER_TIMEOUT, SupervisorClient};
use super::token::TaskToken;
use super::{environment, token_spec};
use crate::config::{LogCollection, Signal};
use crate::credential::{Area, Registry};
use crate::fault::Cause;
use crate::sandbox::{self, Cgroup, GroupKey, Meter, Plan, SandboxRequest, Usage, User, UserRequest};
use crate::state::{
    IssuedToken, ProcessRecord, Records, RunKind, STOP_FILE, StopRecord, TokenRecord, TokenSpec,
};
use crate::supervisor::{self, Exit, KillPolicy, Launch, Logs, Reply, Request};
use crate::task_dir::{self, Gate, IdentityNames, TOKEN_FILE};

/// How long a transient fault is tried again, before Nomad's restart policy takes over.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(20);
/// A signal this soon after a new JWT is taken to be the identity's own `change_mode`.
const AFTER_RENEWAL: Duration = Duration::from_secs(1);

pub struct Process {
    pub run: Arc<Run>,
    pub token: Option<Arc<TaskToken>>,
    pub supervisor: Arc<SupervisorClient>,
    deregister_delay: Duration,
    /// When Nomad last started or recovered the task. It writes the JWT then, though it is not new.
    attached_at: Mutex<SystemTime>,
    has_advised: AtomicBool,
    /// Opened when Nomad first asks for statistics, which it may never do.
    meter: Mutex<Option<Meter>>,
}

/// Who gives the task a Consul token.
enum TokenSource {
    Keeper(Box<TokenRecord>),
    Nomad,
    None { is_proxy: bool },
}

// ---- Prestart

impl Process {
    pub async fn start(
        host: &Arc<Host>,
        all: &Registry<TaskToken>,
        spec: Spec,
        command: String,
    ) -> Result<Arc<Self>, StartError> {
        let spec = Arc::new(spec);
        let account = User::look_up(&spec.user).await?;
        let (planning_host, planned) = (host.clone(), spec.clone());
        let (plan, source) =
            host.background.blocking(move || plan(&planning_host, &planned, account)).await?;

        let token = match source {
            TokenSource::Keeper(record) => {
                let extra_files =
                    spec.options.consul.as_ref().map(token_spec::extra_files).unwrap_or_default();
                Some(TaskToken::open(host, all, *record, extra_files))
            }
            TokenSource::Nomad => {
                let block = IdentityNames::named(None).block();
                let message = format!(
                    "The Consul token that Nomad gave this task is not kept alive. For one that is, add this:\n{block}"
                );
                host.events.emit(&spec.owner.alloc_id, &spec.dir.task, message);
                None
            }
            TokenSource::None { is_proxy: true } => refuse_empty_proxy_token(host).await.map(|()| None)?,
            TokenSource::None { is_proxy: false } => {
                // An identity with neither `file` nor `env` leaves no trace that a driver could see.
                if spec.env.contains_key("NOMAD_TOKEN_consul") {
                    let message = "This task gets no Consul token, as identity \"consul\" has no JWT file. Add to that block:\nfile = true";
                    host.events.emit(&spec.owner.alloc_id, &spec.dir.task, message.to_owned());
                }
                None
            }
        };
        let started = launch(host, spec, command, plan, token.clone()).await;
        if started.is_err()
            && let Some(token) = token
        {
            token.close().await;
        }
        started
    }
}

/// Blocks.
fn plan(host: &Host, spec: &Spec, account: Option<User>) -> Result<(Plan, TokenSource)> {
    ensure!(
        !Gate(&spec.dir).is_up(),
        "a task on this driver keeps its own token: remove it from the companion's serve"
    );
    let task_dir = spec.dir.path();
    let wanted_user = UserRequest {
        name: &spec.user,
        account,
        task_dir: &task_dir,
        group: GroupKey::new(&spec.owner.namespace, &spec.owner.job, &spec.group),
        volumes: &spec.volumes,
    };
    let (user, advice) = host.users.resolve(wanted_user, &host.options)?;
    if let Some(advice) = advice {
        host.events.emit(&spec.owner.alloc_id, &spec.dir.task, advice);
    }
    let request = SandboxRequest {
        options: &spec.options,
        user,
        task_dir: &task_dir,
        cgroup: Cgroup::find(&spec.cpuset_cgroup, &spec.owner.alloc_id, &spec.dir.task),
        network: spec.network.clone(),
        dns: spec.dns.as_ref(),
        has_low_port: spec.has_low_port,
        volumes: &spec.volumes,
    };
    let plan = Plan::new(request, &host.options, &host.state_dir)?;
    if let Some(cgroup) = &plan.cgroup {
        // Nomad uses one cgroup for all runs of a task, and does not empty it in between.
        cgroup.empty()?;
    }

    let proxy_has_token = task_dir::proxy_token(&spec.dir)?;
    let is_proxy = proxy_has_token.is_some();
    let source = if spec.options.consul.is_some() || IdentityNames::named(None).is_in(&spec.dir) {
        let options = spec.options.consul.clone().unwrap_or_default();
        TokenSource::Keeper(Box::new(token_spec::for_process(host, spec, &options, &plan.user, is_proxy)?))
    } else if proxy_has_token.unwrap_or_else(|| spec.dir.has(TOKEN_FILE)) {
        TokenSource::Nomad
    } else {
        TokenSource::None { is_proxy }
    };
    Ok((plan, source))
}

async fn refuse_empty_proxy_token(host: &Host) -> Result<(), StartError> {
    match host.consul.local().agent.replication().await {
        Err(fault) if fault.cause == Cause::AclsDisabled => Ok(()),
        Err(fault) if fault.is_transient() => Err(fault.into()),
        _ => Err(StartError::Permanent(format!(
            "this proxy would start with an empty x-consul-token. To its sidecar_task, which takes Nomad 1.11.1 or \
             later, add this:\n{}",
            IdentityNames::named(None).block()
        ))),
    }
}

/// Waits until a confirmed token is in all of the task's files.
async fn first_token(token: &TaskToken) -> Result<IssuedToken, StartError> {
    let (delivery, credential) = (&token.delivery, token.credential());
    let outcome = credential.until_some(|| {
        if let Some(fault) = credential.fault(Area::Login)
            && !fault.is_transient()
        {
            return Some(Err(fault.into()));
        }
        let written = delivery.files.written(credential)?;
        if written.is_complete {
            return Some(Ok(written.issued));
        }
        Some(Err(StartError::from_message(credential.fault(Area::Files)?.message)))
    });
    let Ok(outcome) = timeout(LOGIN_TIMEOUT, outcome).await else {
        let silence = Cause::Unreachable.because("Consul has not answered the login in 20 s");
        return Err(credential.worst_fault().unwrap_or(silence).into());
    };
    let issued = outcome?;
    delivery.notice.start_with(credential, issued.serial);
    Ok(issued)
}

/// A restart on a timer is a surprise to a job that has not asked for one.
fn advice_on_expiry(task: &Spec, spec: &TokenSpec, first: &IssuedToken) -> Option<String> {
    let has_chosen = task.options.consul.as_ref().is_some_and(|options| options.change_mode.is_some());
    if has_chosen || spec.endpoint.is_some() || spec.outlasts_expiry || spec.files.proxy {
        return None;
    }
    let period = SignedDuration::from_secs(first.renew_at?.since(first.issued_at).as_secs() as i64);
    let fix = match task.options.consul {
        Some(_) => "add this to the consul block in its config:\nendpoint = \"socket\"",
        None => "add this to its config:\nconsul {\n  endpoint = \"socket\"\n}",
    };
    Some(format!(
        "The Consul token expires, so this task is restarted about every {period:#}. To avoid that, {fix}"
    ))
}

// ---- Start

async fn launch(
    host: &Arc<Host>,
    spec: Arc<Spec>,
    command: String,
    plan: Plan,
    token: Option<Arc<TaskToken>>,
) -> Result<Arc<Process>, StartError> {
    let (mut accessor, mut token_variables) = (None, None);
    if let Some(token) = &token {
        token.open_endpoint().await?;
        let first = first_token(token).await?;
        token_variables = Some(variables(host, &token.spec, &first.token));
        if let Some(advice) = advice_on_expiry(&spec, &token.spec, &first) {
            host.events.emit(&spec.owner.alloc_id, &spec.dir.task, advice);
        }
        accessor = Some(first.token.accessor);
    }
    let listen = token.as_ref().and_then(|token| Some(&token.spec.endpoint.as_ref()?.listen));
    let deregister_delay =
        spec.options.consul.as_ref().map(|consul| consul.deregister_delay).unwrap_or_default();
    let record = ProcessRecord {
        token_file: token.as_ref().map(|token| token.name().to_owned()),
        cgroup: plan.cgroup.clone().map(Into::into),
        deregister_delay,
    };
    let run = Run::new(host, &spec, RunKind::Process(record));
    let denied = [&host.options.denied_envvars[..], &spec.options.denied_envvars].concat();
    let collects_logs = host.options.log_collection == LogCollection::Driver;
    let launch = Launch {
        run_dir: run.dir.clone(),
        argv: [command].into_iter().chain(spec.options.args.clone()).collect(),
        env: environment::complete(spec.env.clone(), &plan, token_variables, listen, &denied)?,
        accessor,
        logs: Logs {
            alloc_dir: spec.dir.alloc_dir.clone(),
            task: spec.dir.task.clone(),
            is_disabled: !spec.has_logs,
            rotation: collects_logs.then_some(spec.options.logs),
        },
        plan,
    };

    let _turn = host.spawns.acquire().await;
    let spawning = run.clone();
    let spawned = host.background.blocking(move || {
        let spawned = spawn_supervisor(&spawning, &spec, &launch);
        if spawned.is_err() {
            launch.plan.cgroup.iter().for_each(Cgroup::tidy);
            spawning.remove_records();
        }
        spawned
    });
    Ok(Process::follow(run, deregister_delay, spawned.await?, token))
}

/// Blocks. The record comes first, so that no process ever runs unknown to a later daemon.
fn spawn_supervisor(run: &Run, spec: &Spec, launch: &Launch) -> Result<SupervisorClient, StartError> {
    if let Some(cgroup) = &launch.plan.cgroup {
        cgroup.limit(&spec.limits)?;
    }
    let (host, task_dir) = (&run.host, spec.dir.path());
    let mut ids_in_use = host.users.sibling_ids(&task_dir);
    ids_in_use.retain(|id| *id != launch.plan.user.uid);
    if !ids_in_use.is_empty() && !host.has_live_run(&spec.owner.alloc_id) {
        ids_in_use.clear();
    }
    sandbox::hand_over(&task_dir, &launch.plan.user, &ids_in_use, &host.options)?;
    task_dir::make_executable(&spec.dir, launch.argv[0].as_ref());
    let spawn = || {
        run.store_record()?;
        let listener = supervisor_client::listen_in(&run.dir)?;
        let client = SupervisorClient::open(&run.dir)?;
        let label = format!("{:.8}/{}", spec.owner.alloc_id, spec.dir.task);
        supervisor::spawn(launch, listener, run.host.empty_mount_ns()?.as_deref(), &label)?;
        Ok(client)
    };
    spawn().map_err(StartError::transient)
}

// ---- Poststart

impl Process {
    /// Begins to follow a process, whether we started it or an earlier daemon did.
    pub fn follow(
        run: Arc<Run>,
        deregister_delay: Duration,
        supervisor: SupervisorClient,
        token: Option<Arc<TaskToken>>,
    ) -> Arc<Self> {
        let process = Arc::new(Self {
            run,
            token,
            supervisor: Arc::new(supervisor),
            deregister_delay,
            attached_at: Mutex::new(SystemTime::now()),
            has_advised: AtomicBool::new(false),
            meter: Mutex::default(),
        });
        let following = process.clone();
        process.run.host.background.spawn(async move {
            let told_exit = loop {
                match following.watch_supervisor().await {
                    Ok(told_exit) => break told_exit,
                    Err(error) => following.run.warn(&error),
                }
                sleep(Duration::from_secs(1)).await;
            };
            following.poststop(told_exit).await
        });
        process
    }

    /// Ends when the supervisor has, with the exit if it told us.
    async fn watch_supervisor(self: &Arc<Self>) -> Result<Option<Exit>> {
        let Some(connection) = self.supervisor.send(&Request::Watch)? else { return Ok(None) };
        self.run.set_phase(Phase::Found);
        let mut told_exit = None;
        while let Some((reply, _)) = connection.next().await? {
            match reply {
                Reply::Exited(exit) => told_exit = Some(exit),
                _ => self.poststart(),
            }
        }
        Ok(told_exit)
    }

    fn poststart(self: &Arc<Self>) {
        self.run.set_phase(Phase::Running);
        if let Some(token) = &self.token {
            let (supervisor, deregister_delay) = (self.supervisor.clone(), self.deregister_delay);
            let _ = token.process.set(RunningProcess { supervisor, deregister_delay });
            token.delivery.task_started();
        }
        // If the plugin died with the last daemon, Nomad would take minutes to repeat an unfinished stop.
        let unfinished =
            Records::open(&self.run.dir).and_then(|records| records.read::<StopRecord>(STOP_FILE));
        if let Ok(Some(stop)) = unfinished
            && let Ok(policy) = KillPolicy::try_from(&stop)
        {
            let process = self.clone();
            self.run.host.background.spawn(async move { process.stop(policy).await });
        }
    }

    pub fn recovered(&self) {
        *self.attached_at.lock() = SystemTime::now();
    }

    pub async fn signal(&self, signal: Signal) -> Result<()> {
        self.advise_on_identity();
        self.supervisor.ask(&Request::Signal(signal), ANSWER_TIMEOUT).await.map(drop)
    }

    pub async fn exec(&self, argv: Vec<String>, tty: bool) -> Result<Session> {
        let current = self.token.as_ref().and_then(|token| {
            let issued = token.credential().state(|state| state.current.clone())?;
            Some(variables(&self.run.host, &token.spec, &issued.token))
        });
        Session::open(&self.supervisor, argv, tty, current.unwrap_or_default())
            .await?
            .context("the task is not running")
    }

    /// `None` if it cannot be told.
    pub async fn usage(&self) -> Option<Usage> {
        if let Some(meter) = self.meter.lock().as_mut() {
            return meter.read();
        }
        if let Some(cgroup) = self.cgroup() {
            return self.meter.lock().insert(Meter::open(&cgroup).ok()?).read();
        }
        match self.supervisor.ask(&Request::Usage, ANSWER_TIMEOUT).await {
            Ok(Some(Reply::Usage(usage))) => Some(usage),
            _ => None,
        }
    }

    /// A driver is not told of the identity's `change_mode`, but can see it at work.
    fn advise_on_identity(&self) {
        let Some(token) = &self.token else { return };
        if self.has_advised.load(Relaxed) {
            return;
        }
        let Ok((name, _, file)) = token.identity.file(&token.spec.dir) else { return };
        let Ok(written_at) = file.modified() else { return };
        let is_renewal = written_at > *self.attached_at.lock() + 3 * AFTER_RENEWAL;
        if is_renewal && written_at.elapsed().is_ok_and(|age| age < AFTER_RENEWAL) {
            self.has_advised.store(true, Relaxed);
            self.run.emit(format!(
                "Nomad signalled or restarted this task as its JWT was renewed, but its Consul token is the same. If identity \
                 {name:?} has a change_mode, remove it, and set change_mode in the consul block inside the task's config"
            ));
        }
    }
}

// ---- Stop

impl Process {
    /// Ends when the supervisor has been asked to end the process.
    pub async fn stop(&self, policy: KillPolicy) -> Result<()> {
        self.advise_on_identity();
        if let Some(token) = &self.token {
            let has_services = token.delivery.services.has_any_from_job() || token.delivery.is_stopping();
            if has_services && !policy.timeout.is_zero() {
                self.deregister(token, policy).await;
            }
            token.delivery.task_stopping();
        }
        self.supervisor.ask(&Request::Stop(policy), ANSWER_TIMEOUT).await.map(drop)
    }

    async fn deregister(&self, token: &TaskToken, policy: KillPolicy) {
        if let Err(error) = self.run.store(STOP_FILE, StopRecord::from(policy)).await {
            self.run.warn(&error);
        }
        token.keep_spare_jwt().await;
        token.delivery.task_stopping();
        token.delivery.services.wait_for_deregistrations(token.credential()).await;
        sleep(self.deregister_delay).await;
    }

    /// The supervisor is gone. Nomad hears of that last, since it may then start the next run.
    async fn poststop(&self, told_exit: Option<Exit>) {
        let stored_exit = self.run.stored_exit();
        // Only a supervisor that was killed leaves processes behind. If it was gone before we looked, a
        // later run may have the cgroup by now.
        let was_killed = stored_exit.is_none() && told_exit.is_none() && self.run.phase() != Phase::Unknown;
        if was_killed && let Some(cgroup) = self.cgroup() {
            let emptied = self.run.host.background.blocking(move || cgroup.empty()).await;
            emptied.unwrap_or_else(|error| self.run.warn(&error));
        }
        if let Some(token) = &self.token
            && !token.delivery.has_task_ended()
        {
            token.close().await;
        }
        match (stored_exit, told_exit) {
            (Some(exit), _) => self.run.set_phase(Phase::Ended(exit)),
            (None, Some(exit)) => self.run.end_with(exit).await,
            (None, None) => self.run.set_phase(Phase::Lost),
        }
    }

    /// Blocks. Removes what Nomad does not know of.
    pub fn tidy_cgroup(&self) {
        self.cgroup().iter().for_each(Cgroup::tidy);
    }

    fn cgroup(&self) -> Option<Cgroup> {
        match &self.run.record.kind {
            RunKind::Process(record) => record.cgroup.clone().map(Into::into),
            RunKind::Companion { .. } => None,
        }
    }
}
