//! The loop that runs a [`Machine`]: it stores the ledger, performs each action and watches the token.

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use tokio::sync::{Notify, RwLock, watch};
use tracing::{debug, warn};

use super::machine::{Action, Command, Machine, Outcome, Step};
use super::{Ledger, Policy, Report};
use crate::consul::{Consul, Health, Login, Owner, Service, Token, Urgency};
use crate::fault::Fault;
use crate::metrics::Counters;
use crate::secret::Secret;
use crate::time::{Moment, sleep_until};

/// The task that a token is kept for.
pub trait Holder: Send + Sync + 'static {
    fn owner(&self) -> &Owner;
    fn auth_method(&self) -> Option<&str>;
    fn services(&self) -> &[Service];
    fn policy(&self) -> Policy;

    /// The JWT as it is now.
    fn jwt(&self) -> Result<Secret, Fault>;
    /// Puts the token into the task's files, leaving alone those that hold it already.
    fn write(&self, token: &Token) -> anyhow::Result<()>;
    fn notify<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, anyhow::Result<()>>;
    fn report(&self, report: Report);

    fn store(&self, ledger: &Ledger) -> anyhow::Result<()>;
    /// Nothing is held or owed any longer.
    fn finish(&self);
}

/// What all leases have in common.
pub struct Shared {
    pub consul: Consul,
    pub counters: Counters,
    /// Read-locked from the start of an action until its outcome is stored. Whoever takes it for
    /// writing can exit without losing a token or repeating a notice.
    pub activity: RwLock<()>,
}

pub struct Lease<H> {
    pub holder: H,
    machine: watch::Sender<Machine>,
    commanded: Notify,
    shared: Arc<Shared>,
}

impl<H: Holder> Lease<H> {
    pub fn new(holder: H, ledger: Ledger, shared: Arc<Shared>) -> Self {
        let machine = watch::Sender::new(Machine::new(ledger, holder.policy(), fastrand::u64(..)));
        Self { holder, machine, commanded: Notify::new(), shared }
    }

    pub fn command(&self, command: Command) {
        self.machine.send_modify(|machine| machine.command(command, Moment::now()));
        self.commanded.notify_one();
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Machine) -> T) -> T {
        look(&self.machine.borrow())
    }

    /// Waits until `look` finds something.
    pub async fn until<T>(&self, mut look: impl FnMut(&Machine) -> Option<T>) -> T {
        let mut machine = self.machine.subscribe();
        loop {
            if let Some(found) = look(&machine.borrow_and_update()) {
                return found;
            }
            let _ = machine.changed().await;
        }
    }

    /// Ends when the lease has been closed and its last token logged out.
    pub async fn run(self: &Arc<Self>) {
        tokio::select! {
            () = self.act() => self.holder.finish(),
            never = self.watch() => match never {},
        }
    }

    async fn act(self: &Arc<Self>) {
        let mut stored = self.inspect(|machine| machine.ledger().clone());
        loop {
            let activity = self.shared.activity.read().await;
            let step = self.change(|machine| machine.next(Moment::now()));
            if step == Step::Finished {
                return;
            }
            self.store(&mut stored).await;
            match step {
                Step::Do(action) => {
                    // Boxed, or every idle lease would be as large as an HTTP call.
                    let outcome = Box::pin(self.perform(&action)).await.unwrap_or_else(Outcome::Failed);
                    debug!(
                        task = self.holder.owner().task,
                        alloc = self.holder.owner().alloc_id,
                        "{action:?}: {outcome:?}"
                    );
                    self.change(|machine| machine.record(action, outcome, Moment::now()));
                    self.store(&mut stored).await;
                }
                Step::Wait(Some(due)) => {
                    drop(activity);
                    tokio::select! {
                        () = sleep_until(due) => {}
                        () = self.commanded.notified() => {}
                    }
                }
                Step::Wait(None) | Step::Finished => {
                    drop(activity);
                    self.commanded.notified().await;
                }
            }
        }
    }

    fn change<T>(&self, apply: impl FnOnce(&mut Machine) -> T) -> T {
        let mut result = None;
        self.machine.send_modify(|machine| result = Some((apply(machine), machine.take_reports())));
        let (result, reports) = result.expect("send_modify calls its closure");
        for report in reports {
            if let Report::Replaced(reason) = report {
                self.shared.counters.rotation(reason);
            }
            self.holder.report(report);
        }
        result
    }

    /// A full disk must not let a token lapse, so a failure here is logged and the work goes on.
    async fn store(self: &Arc<Self>, stored: &mut Ledger) {
        let Some(ledger) =
            self.inspect(|machine| (machine.ledger() != stored).then(|| machine.ledger().clone()))
        else {
            return;
        };
        match self.blocking(move |holder| holder.store(&ledger).map(|()| ledger)).await {
            Ok(ledger) => *stored = ledger,
            Err(error) => warn!("a crash now would leak a token: {error:#}"),
        }
    }

    async fn blocking<T: Send + 'static>(self: &Arc<Self>, work: impl FnOnce(&H) -> T + Send + 'static) -> T {
        let lease = self.clone();
        crate::blocking(move || work(&lease.holder)).await
    }

    async fn perform(self: &Arc<Self>, action: &Action) -> Result<Outcome, Fault> {
        let (consul, services) = (&self.shared.consul, self.holder.services());
        let found = |is_known| if is_known { Outcome::Done } else { Outcome::TokenNotFound };
        match action {
            Action::Login(urgency) => {
                let outcome = self.login(*urgency).await;
                self.shared.counters.login(outcome.as_ref().err().map(|fault| fault.cause));
                return outcome;
            }
            Action::Confirm(token) => return consul.confirm(token).await.map(found),
            Action::Withdraw { token, register_first } => {
                return self.withdraw(token, *register_first).await.map(found);
            }
            Action::Register(token) => consul.local().agent.register(token, services).await?,
            Action::Write(token) => {
                let token = token.clone();
                self.blocking(move |holder| holder.write(&token)).await.map_err(Fault::of_node)?;
            }
            Action::Notify(token) => self.holder.notify(token).await.map_err(Fault::of_node)?,
            Action::Logout(token) => consul.logout(token).await?,
        }
        Ok(Outcome::Done)
    }

    async fn login(self: &Arc<Self>, urgency: Urgency) -> Result<Outcome, Fault> {
        let jwt = self.blocking(H::jwt).await?;
        let login =
            Login { jwt: &jwt, auth_method: self.holder.auth_method(), owner: self.holder.owner(), urgency };
        let sent = Moment::now();
        Ok(Outcome::LoggedIn { token: self.shared.consul.login(login).await?, sent })
    }

    /// An agent accepts a deleted token from its cache and then fails to update the catalog, in silence.
    /// So the deregistration counts only if the token is still alive after it.
    async fn withdraw(&self, token: &Token, register_first: bool) -> Result<bool, Fault> {
        let (consul, services) = (&self.shared.consul, self.holder.services());
        let agent = &consul.local().agent;
        if register_first {
            if !consul.is_alive(token).await? {
                return Ok(false);
            }
            // A service that is denied was never registered; the others still have to go.
            agent
                .register(token, services)
                .await
                .or_else(|fault| if fault.is_transient() { Err(fault) } else { Ok(()) })?;
        }
        let deregistered = agent.deregister(token, services).await;
        if consul.is_alive(token).await? { deregistered.map(|()| true) } else { Ok(false) }
    }

    /// Tells the machine of its token's death, and of outages at the token's home.
    async fn watch(&self) -> Infallible {
        let usable = |machine: &Machine| machine.ledger().usable().map(|held| held.token.clone());
        let mut watcher = self.shared.consul.local();
        loop {
            let token = self.inspect(usable);
            watcher =
                token.as_ref().and_then(|token| self.shared.consul.home(token.home).ok()).unwrap_or(watcher);
            let death = async {
                let Some(token) = &token else { return };
                if let Ok(home) = self.shared.consul.home(token.home) {
                    Box::pin(home.until_dead(token)).await;
                    self.command(Command::Dead(token.accessor.clone()));
                }
            };
            let outages = async {
                let mut health = watcher.health();
                loop {
                    match health.borrow_and_update().clone() {
                        Health::Unreachable(fault) => self.command(Command::Outage(fault)),
                        Health::Reachable => self.command(Command::Reachable),
                        Health::Unknown => {}
                    }
                    let _ = health.changed().await;
                }
            };
            tokio::select! {
                _ = async { tokio::join!(death, outages) } => {}
                () = self.until(|machine| (usable(machine) != token).then_some(())) => {}
            }
        }
    }
}
