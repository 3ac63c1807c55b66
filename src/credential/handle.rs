//! What a credential's loops and its consumers share, and how they wait for each other.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use super::machine::Machine;
use super::problems::{Area, Problems};
use crate::fault::Fault;
use crate::state::{Consumer, IssuedToken, Reason, Token, TokenState};
use crate::time::{Backoff, Clock, Moment};

/// A disk that hangs must not let a token lapse.
const SAVE_TIMEOUT: Duration = Duration::from_secs(5);

/// Something that the credential's owner should hear.
#[derive(Clone, Debug, PartialEq)]
pub enum TokenEvent {
    /// `notice` says what was done about it, such as "sent SIGHUP".
    Replaced {
        reason: Reason,
        notice: Option<String>,
    },
    Degraded(Fault),
    Recovered,
    /// These services could not be deregistered, and no further attempt will be made.
    Abandoned {
        ids: Vec<String>,
        fault: Fault,
    },
}

impl TokenEvent {
    /// `subject` says whose token it is, such as `task "web"`.
    pub fn message(&self, subject: &str) -> String {
        match self {
            Self::Replaced { reason, notice } => {
                let because = match reason {
                    Reason::Expiring => "it was due to expire",
                    Reason::Expired => "it had expired",
                    Reason::Revoked => "it was deleted in Consul",
                    Reason::Requested => "an operator asked",
                };
                let notice = notice.as_ref().map(|notice| format!("; {notice}")).unwrap_or_default();
                format!("Consul token replaced because {because}{notice}")
            }
            Self::Degraded(fault) => format!("Consul token of {subject} degraded, still trying: {fault}"),
            Self::Recovered => format!("Consul token of {subject} recovered"),
            Self::Abandoned { ids, fault } => {
                let flags = Vec::from_iter(ids.iter().map(|id| format!("-id={id}"))).join(" and ");
                format!("Gave up deregistering, so run `consul services deregister` with {flags}: {fault}")
            }
        }
    }
}

pub struct Credential {
    pub clock: Clock,
    machine: Mutex<Machine>,
    problems: Mutex<Problems>,
    /// Counts the changes to the credential and to its consumers.
    version: AtomicU64,
    /// Every wait looks again at this. A token has a dozen waits, and one on a `watch` channel is twice the size.
    on_change: Notify,
    /// The latest version that the saver has tried to store.
    attempted_version: AtomicU64,
    on_save_attempt: Notify,
    pub(super) consul_is_back: Notify,
    reports_problems: AtomicBool,
    listener: Box<dyn Fn(TokenEvent) + Send + Sync>,
}

impl Credential {
    pub fn new(
        state: TokenState,
        clock: Clock,
        seed: u64,
        listener: impl Fn(TokenEvent) + Send + Sync + 'static,
    ) -> Self {
        Self {
            clock,
            machine: Mutex::new(Machine::new(state, seed)),
            problems: Mutex::default(),
            version: AtomicU64::new(1),
            on_change: Notify::new(),
            attempted_version: AtomicU64::new(0),
            on_save_attempt: Notify::new(),
            consul_is_back: Notify::new(),
            reports_problems: AtomicBool::new(false),
            listener: Box::new(listener),
        }
    }

    // ---- Looking and waiting

    pub fn state<T>(&self, read: impl FnOnce(&TokenState) -> T) -> T {
        read(self.machine.lock().state())
    }

    pub(super) fn machine<T>(&self, read: impl FnOnce(&Machine) -> T) -> T {
        read(&self.machine.lock())
    }

    /// The confirmed token, unless it is known to be dead or has expired.
    pub fn live_token(&self) -> Option<IssuedToken> {
        let current = self.state(|state| state.usable().cloned())?;
        if current.has_expired(self.clock.now()) { None } else { Some(current) }
    }

    pub fn is_attached(&self, consumer: Consumer) -> bool {
        self.state(|state| state.consumers.contains(&consumer))
    }

    pub fn refused_logins(&self) -> u32 {
        self.machine(Machine::refused_logins)
    }

    /// From 0 to 1.
    pub fn random(&self) -> f64 {
        self.machine.lock().random().f64()
    }

    /// A consumer calls this when it has changed its own state.
    pub fn changed(&self) {
        self.version.fetch_add(1, Relaxed);
        self.on_change.notify_waiters();
    }

    pub(super) fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    /// Ends at the first change after this call, even one that comes before the future is awaited.
    pub(super) fn next_change(&self) -> Notified<'_> {
        self.on_change.notified()
    }

    /// Waits until `find` finds something. It is called again after each change.
    pub fn until_some<T>(&self, find: impl FnMut() -> Option<T>) -> impl Future<Output = T> {
        look_at_each(&self.on_change, find)
    }

    pub fn until(&self, mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
        self.until_some(move || holds().then_some(()))
    }

    /// Waits until the present state is on disk, or the attempt has failed. The saver reports a failure
    /// and tries again, and the caller goes on: a full disk must not let a token lapse.
    pub async fn save(&self) {
        let wanted = self.version();
        let is_attempted = || (self.attempted_version.load(Relaxed) >= wanted).then_some(());
        let _ = tokio::time::timeout(SAVE_TIMEOUT, look_at_each(&self.on_save_attempt, is_attempted)).await;
    }

    pub(super) fn save_attempted(&self, version: u64) {
        self.attempted_version.store(version, Relaxed);
        self.on_save_attempt.notify_waiters();
    }

    /// Counts a consumer's failure, and returns the number of failures in a row.
    pub fn back_off(&self, retry: &mut Backoff, ceiling: Duration) -> u32 {
        retry.fail(self.clock.now(), ceiling, self.machine.lock().random())
    }

    /// Waits until a retry is due. The end of an outage cuts that short.
    pub async fn until_due(&self, due: Moment) {
        let outage_ended = async {
            self.consul_is_back.notified().await;
            tokio::time::sleep(Duration::from_secs(1).mul_f64(self.random())).await;
        };
        tokio::select! {
            biased;
            () = self.clock.sleep_until(due) => {}
            () = outage_ended => {}
        }
    }

    // ---- Changing

    pub(super) fn update<T>(&self, change: impl FnOnce(&mut Machine, Moment) -> T) -> T {
        let result = change(&mut self.machine.lock(), self.clock.now());
        self.changed();
        result
    }

    /// The consumer has moved on to the token with this serial. Earlier ones stay valid for `delay`.
    pub fn acknowledge(&self, consumer: Consumer, serial: u32, delay: Duration) {
        self.update(|machine, now| machine.acknowledge(consumer, serial, delay, now));
    }

    /// The consumer needs no token any longer.
    pub fn detach(&self, consumer: Consumer) {
        self.update(|machine, _| machine.detach(consumer));
    }

    /// Takes a token that somebody else holds too. It is not logged out before the close.
    pub fn pin(&self, token: Token, sent_at: Moment) {
        self.update(|machine, _| machine.pin(token, sent_at));
    }

    pub fn is_dormant(&self) -> bool {
        self.machine(|machine| machine.is_dormant)
    }

    /// A dormant credential does not log in.
    pub fn set_dormant(&self, is_dormant: bool) {
        self.update(|machine, _| machine.is_dormant = is_dormant);
    }

    pub fn request_rotation(&self) {
        self.update(Machine::request_rotation);
    }

    /// Only for a token whose death a consistent read has confirmed.
    pub fn mark_dead(&self, token: &Token) {
        self.update(|machine, now| machine.mark_dead(token, now));
    }

    /// Forgets failed logins, so that the next is tried at once.
    pub fn hurry(&self) {
        self.update(|machine, _| machine.hurry());
    }

    // ---- Problems and events

    pub fn worst_fault(&self) -> Option<Fault> {
        self.problems.lock().worst().cloned()
    }

    pub fn fault(&self, area: Area) -> Option<Fault> {
        self.problems.lock().of(area).cloned()
    }

    /// `failures` counts those in a row.
    pub fn raise(&self, area: Area, fault: Fault, failures: u32) {
        let is_known = self.fault(area).as_ref() == Some(&fault);
        let is_news = self.problems.lock().raise(area, fault.clone(), failures);
        // A token that cannot be logged out matters even when its task has gone.
        if is_news && (self.reports_problems.load(Relaxed) || area == Area::Logout) {
            self.emit(TokenEvent::Degraded(fault));
        }
        if !is_known {
            self.changed();
        }
    }

    pub fn clear(&self, area: Area) {
        if self.fault(area).is_none() {
            return;
        }
        let has_recovered = self.problems.lock().clear(area);
        if has_recovered && self.reports_problems.load(Relaxed) {
            self.emit(TokenEvent::Recovered);
        }
        self.changed();
    }

    /// Before its task runs, a fault is the start's own error. After it has ended, there is nobody to tell.
    pub fn report_problems(&self, is_wanted: bool) {
        let was_wanted = self.reports_problems.swap(is_wanted, Relaxed);
        let missed = self.problems.lock().recap().cloned();
        if is_wanted
            && !was_wanted
            && let Some(fault) = missed
        {
            self.emit(TokenEvent::Degraded(fault));
        }
    }

    pub fn emit(&self, event: TokenEvent) {
        (self.listener)(event);
    }
}

/// Calls `find` now and after each notification, until it finds something.
async fn look_at_each<T>(notification: &Notify, mut find: impl FnMut() -> Option<T>) -> T {
    loop {
        // Made first, so that a notification just after the look is not missed.
        let notified = notification.notified();
        if let Some(found) = find() {
            return found;
        }
        notified.await;
    }
}
