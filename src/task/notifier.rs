//! How each kind of task hears of a new token, and what its events then say.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::environment::is_denied;
use super::exec::Session;
use super::host::Host;
use super::supervisor_client::{ANSWER_TIMEOUT, SupervisorClient};
use crate::credential::TokenEvent;
use crate::delivery::{Delivery, Notified, Notifier};
use crate::fault::Fault;
use crate::state::{Change, Reason, Script, SupervisorNotice, TaskKind, Token, TokenSpec};
use crate::supervisor::{Exit, KillPolicy, Notice, Reply, Request, Variables};
use crate::task_dir::{Gate, Rendered};
use crate::time::Moment;

pub struct TaskNotifier<'a> {
    pub host: &'a Host,
    pub spec: &'a TokenSpec,
    pub delivery: &'a Delivery,
    /// Set before a process counts as running.
    pub process: &'a OnceLock<RunningProcess>,
}

pub struct RunningProcess {
    pub supervisor: Arc<SupervisorClient>,
    pub deregister_delay: Duration,
}

/// What the task's processes get in their environment with this token.
pub fn variables(host: &Host, spec: &TokenSpec, token: &Token) -> Variables {
    let TaskKind::Process { variables: names, .. } = &spec.task else { return Variables::new() };
    let allowed = names.iter().filter(|name| !is_denied(name, &host.options.denied_envvars));
    allowed.map(|name| (name.clone(), spec.shown(token).expose().to_owned())).collect()
}

/// Turns what happens to a task's credential into task events.
pub fn report(host: &Host, spec: &TokenSpec, event: TokenEvent) {
    let message = event.message(&format!("task {:?}", spec.owner.task));
    match (&event, &spec.task) {
        (TokenEvent::Replaced { reason, .. }, _) => host.counters.rotation(*reason),
        (TokenEvent::Degraded(_) | TokenEvent::Recovered, TaskKind::Served { companion }) => {
            host.events.emit(&spec.owner.alloc_id, companion, &message);
        }
        _ => {}
    }
    host.events.emit(&spec.owner.alloc_id, &spec.owner.task, message);
}

impl Notifier for TaskNotifier<'_> {
    async fn notify(&self, token: &Token, id: &str) -> Result<Notified, Fault> {
        let outcome = match &self.spec.task {
            _ if self.spec.endpoint.is_some() => Ok(Notified::Yes(None)),
            _ if self.spec.outlasts_expiry && self.is_for_expiry() => Ok(Notified::Spared),
            TaskKind::Process { change: Change::Notice(notice @ SupervisorNotice::Restart(_)), .. } => {
                self.restart(notice, token, id).await
            }
            TaskKind::Process { change: Change::Notice(notice), .. } => {
                self.tell_supervisor(notice, token, id).await
            }
            TaskKind::Process { change: Change::Script(script), .. } => self.run_script(script, token).await,
            TaskKind::Process { change: Change::Noop, .. } => Ok(Notified::Yes(None)),
            TaskKind::Served { .. } => self.wait_for_template(token).await,
        };
        outcome.map_err(Fault::of_node)
    }
}

impl TaskNotifier<'_> {
    fn process(&self) -> Result<&RunningProcess> {
        self.process.get().context("the task has no supervisor")
    }

    fn supervisor(&self) -> Result<&SupervisorClient> {
        Ok(&self.process()?.supervisor)
    }

    fn is_for_expiry(&self) -> bool {
        let last_change = self.delivery.credential.state(|tokens| tokens.last_change);
        matches!(last_change, Some((_, Reason::Expiring | Reason::Expired)))
    }

    /// The services are out of the catalog meanwhile, so that no caller is sent to a process that is down.
    async fn restart(&self, notice: &SupervisorNotice, token: &Token, id: &str) -> Result<Notified> {
        let Delivery { services, credential, .. } = self.delivery;
        let deregister_delay = self.process()?.deregister_delay;
        if services.has_any_from_job() {
            services.withdraw(credential);
            services.wait_for_deregistrations(credential).await;
            tokio::time::sleep(deregister_delay).await;
        }
        let outcome = self.tell_supervisor(notice, token, id).await;
        services.advertise(credential);
        outcome
    }

    async fn tell_supervisor(&self, notice: &SupervisorNotice, token: &Token, id: &str) -> Result<Notified> {
        let (notice, drain_time) = match notice {
            SupervisorNotice::Signal(signal) => (Notice::Signal(signal.parse()?), Duration::ZERO),
            SupervisorNotice::Restart(stop) => (Notice::Restart(KillPolicy::try_from(stop)?), stop.timeout),
        };
        let variables = variables(self.host, self.spec, token);
        let request = Request::Notify { accessor: id.to_owned(), notice, variables };
        let done = match (self.supervisor()?.ask(&request, drain_time + ANSWER_TIMEOUT).await?, notice) {
            (None | Some(Reply::NotRunning), _) => return Ok(Notified::NotRunning),
            (_, Notice::Signal(signal)) => format!("sent {}", signal.0),
            (Some(Reply::Restarted { was_killed: true }), _) => format!(
                "restarted the process, which was killed because it had not ended after {drain_time:?}. \
                 If it needs longer, raise kill_timeout in the driver's consul block"
            ),
            (_, Notice::Restart(_)) => "restarted the process".into(),
        };
        Ok(Notified::Yes(Some(done)))
    }

    /// A script that could not be launched is tried again. One that ran and failed is not, as with a template's.
    async fn run_script(&self, script: &Script, token: &Token) -> Result<Notified> {
        let _running = self.host.scripts.token();
        let argv = [&script.command].into_iter().chain(&script.args).cloned().collect();
        let opened = Session::open(self.supervisor()?, argv, false, variables(self.host, self.spec, token));
        let Some(session) = opened.await.context("the change_script could not be launched")? else {
            return Ok(Notified::NotRunning);
        };
        // Its output stays out of the event, since it could hold the token.
        let failure = match session.finish(script.timeout).await {
            Ok((Exit::Code { code: 0, .. }, _)) => None,
            Ok((Exit::Code { code, .. }, _)) => Some(format!("it exited with {code}")),
            Ok((Exit::Signal { signal, .. }, _)) => Some(format!("it was ended by signal {signal}")),
            Ok((Exit::Failed(reason), _)) => Some(reason),
            Err(error) => Some(format!("{error:#}")),
        };
        if let Some(failure) = failure {
            let message = format!("The change_script for the new Consul token failed: {failure}");
            self.host.events.emit(&self.spec.owner.alloc_id, &self.spec.owner.task, message);
        }
        Ok(Notified::Yes(Some("ran the change_script".into())))
    }

    /// Nomad gives a served task its notice when it renders the template. Until then the task goes on with
    /// the old token, so that must stay valid.
    async fn wait_for_template(&self, token: &Token) -> Result<Notified> {
        let (began, credential) = (Moment::now(), &self.delivery.credential);
        loop {
            let (dir, secret) = (self.spec.dir.clone(), token.secret.clone());
            match self.host.background.blocking(move || Gate(&dir).rendered(&secret)).await? {
                Rendered::ThisToken => return Ok(Notified::Yes(None)),
                _ if !self.host.events.is_agent_ready() => bail!("the Nomad agent is away"),
                Rendered::Nothing => return Ok(Notified::Yes(None)),
                Rendered::AnotherToken => {}
            }
            let pause =
                (Moment::now().since(began) / 10).clamp(Duration::from_millis(100), Duration::from_secs(10));
            let is_superseded = || credential.live_token().is_none_or(|live| live.token != *token);
            if tokio::time::timeout(pause, credential.until(is_superseded)).await.is_ok() {
                return Ok(Notified::Superseded);
            }
        }
    }
}
