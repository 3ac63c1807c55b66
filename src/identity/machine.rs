//! When to log in, replace, write, notify and log out. Pure: the time and the seed are arguments.

use std::time::Duration;

use super::ledger::{Held, Ledger, Policy, Reason, Retiring, Stage};
use super::trouble::{Area, Report, Trouble};
use crate::consul::{Token, Urgency};
use crate::fault::{Cause, Fault};
use crate::time::{Backoff, Moment, Rate};

/// How long a new token may be denied while it spreads to Consul's other servers.
const CONFIRM_WITHIN: Duration = Duration::from_secs(10);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// Whatever keeps deleting a task's tokens cannot make it restart in a tight loop.
const REPLACEMENT_RATE: Rate = Rate::new(Duration::from_secs(10), 5);
/// After a stop, the refused logins or deregistrations before the services are given up.
const CLEANUP_REFUSALS: u32 = 12;

/// News from outside. It may arrive at any time, also while an action is under way.
#[derive(Clone, Debug)]
pub enum Command {
    /// The process is to start with the [delivered](Machine::delivered) token, so it needs no notice of it.
    Taken,
    Started,
    Stopping,
    Close,
    /// Sets, or with `None` calls off, a close at a later time.
    CloseAt(Option<Moment>),
    Rotate,
    /// Somebody else wrote to the task's files.
    Rewrite,
    /// Consul has confirmed that the token with this accessor is gone.
    Dead(String),
    Outage(Fault),
    Reachable,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Login(Urgency),
    Confirm(Token),
    Register(Token),
    Write(Token),
    Notify(Token),
    /// Deregisters the services, and checks that the token was alive to do it.
    Withdraw {
        token: Token,
        register_first: bool,
    },
    Logout(Token),
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    LoggedIn { token: Token, sent: Moment },
    TokenNotFound,
    Failed(Fault),
}

#[derive(Debug, PartialEq)]
pub enum Step {
    Do(Action),
    /// Until then, or until the next command.
    Wait(Option<Moment>),
    /// Nothing is held and nothing is owed.
    Finished,
}

/// The caller loops: [`next`](Self::next), store the ledger, perform the action,
/// [`record`](Self::record) its outcome. One action is under way at a time.
#[derive(Debug)]
pub struct Machine {
    ledger: Ledger,
    policy: Policy,
    random: fastrand::Rng,
    // The rest is lost in a crash, which costs no more than repeating a harmless step.
    is_written: bool,
    /// The files were overwritten after the latest write began.
    is_overwritten: bool,
    is_registered: bool,
    denied_since: Option<Moment>,
    cleanup_refusals: u32,
    replacements: Rate,
    retry: Retries,
    trouble: Trouble,
    reports: Vec<Report>,
}

#[derive(Debug, Default)]
struct Retries {
    login: Backoff,
    confirm: Backoff,
    write: Backoff,
    notify: Backoff,
    services: Backoff,
    logout: Backoff,
}

impl Machine {
    pub fn new(ledger: Ledger, policy: Policy, seed: u64) -> Self {
        Self {
            ledger,
            policy,
            random: fastrand::Rng::with_seed(seed),
            is_written: false,
            is_overwritten: false,
            is_registered: false,
            denied_since: None,
            cleanup_refusals: 0,
            replacements: REPLACEMENT_RATE,
            retry: Retries::default(),
            trouble: Trouble::default(),
            reports: Vec::new(),
        }
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// The confirmed token that the task's files hold.
    pub fn delivered(&self) -> Option<&Token> {
        self.ledger.usable().filter(|_| self.is_written).map(|held| &held.token)
    }

    pub fn fault(&self) -> Option<&Fault> {
        self.trouble.worst()
    }

    pub fn take_reports(&mut self) -> Vec<Report> {
        std::mem::take(&mut self.reports)
    }

    pub fn command(&mut self, command: Command, now: Moment) {
        match command {
            Command::Taken => self.release_predecessors(now),
            Command::Started if self.ledger.stage == Stage::Starting => {
                self.ledger.stage = Stage::Running;
                self.ledger.advertised = self.policy.has_services;
                self.report(self.trouble.recap());
            }
            Command::Started => {}
            Command::Stopping => self.wind_down(Stage::Stopping),
            Command::Close => self.wind_down(Stage::Closed),
            Command::CloseAt(moment) => self.ledger.close_at = moment,
            Command::Rotate if self.ledger.current.is_some() => {
                self.ledger.condemned.get_or_insert(Reason::Requested);
                self.retry.login.due = now;
            }
            Command::Rotate => {}
            Command::Rewrite => (self.is_written, self.is_overwritten) = (false, true),
            Command::Dead(accessor) => self.mark_dead(&accessor, now),
            Command::Outage(fault) => self.raise(Area::Outage, fault, u32::MAX),
            Command::Reachable => {
                let Retries { login, services, logout, .. } = &mut self.retry;
                for backoff in [login, services, logout] {
                    backoff.due = backoff.due.min(now + Duration::from_secs(1).mul_f64(self.random.f64()));
                }
                self.clear(Area::Outage);
            }
        }
    }

    pub fn next(&mut self, now: Moment) -> Step {
        self.advance(now);
        let ledger = &self.ledger;
        if ledger.stage == Stage::Closed && !ledger.advertised && !ledger.holds_tokens() {
            return Step::Finished;
        }
        let mut wake_at = ledger.close_at.filter(|_| ledger.stage < Stage::Closed);
        for (due, action) in self.agenda(now) {
            if due <= now {
                self.is_overwritten = false;
                return Step::Do(action);
            }
            wake_at = Some(wake_at.map_or(due, |sooner| sooner.min(due)));
        }
        Step::Wait(wake_at)
    }

    /// Everything that is to be done, with its time, the most pressing first.
    fn agenda(&self, now: Moment) -> Vec<(Moment, Action)> {
        let (ledger, retry) = (&self.ledger, &self.retry);
        let is_active = ledger.stage <= Stage::Running;
        let mut agenda = Vec::new();

        if let Some(candidate) = &ledger.candidate {
            agenda.push((retry.confirm.due, Action::Confirm(candidate.token.clone())));
        } else if let Some(Held { token, .. }) = ledger.usable() {
            if ledger.advertised && is_active && !self.is_registered {
                agenda.push((retry.services.due, Action::Register(token.clone())));
            }
            if ledger.advertised && !is_active {
                let withdraw = Action::Withdraw { token: token.clone(), register_first: !self.is_registered };
                agenda.push((retry.services.due, withdraw));
            }
        }
        if let Some(held) = ledger.usable().filter(|held| is_active && !held.has_expired(now)) {
            if !self.is_written {
                agenda.push((retry.write.due, Action::Write(held.token.clone())));
            } else if let (Some(due), Stage::Running) = (ledger.notice_at, ledger.stage) {
                agenda.push((due.max(retry.notify.due), Action::Notify(held.token.clone())));
            }
        }
        if let Some(wanted_at) = self.new_token_wanted_at() {
            let urgency = if ledger.current.is_none() { Urgency::First } else { Urgency::Renewal };
            agenda.push((
                wanted_at.max(retry.login.due).max(self.replacements.allowed_at()),
                Action::Login(urgency),
            ));
        }
        for old in &ledger.retiring {
            // The agent writes the services to the catalog with an old token until it has the new one.
            let is_in_use =
                old.logout_at != Some(Moment::AT_ONCE) && ledger.advertised && !self.services_have_moved();
            let released_at = old.logout_at.filter(|_| !is_in_use);
            // A token that has expired is gone already, so its logout only settles the ledger.
            let expired_at = old.held.expires_at().map(|end| end + CONFIRM_WITHIN);
            if let Some(due) = released_at.into_iter().chain(expired_at).min() {
                agenda.push((due.max(retry.logout.due), Action::Logout(old.held.token.clone())));
            }
        }
        agenda
    }

    fn new_token_wanted_at(&self) -> Option<Moment> {
        let ledger = &self.ledger;
        match ledger.usable() {
            _ if ledger.candidate.is_some() => None,
            None if ledger.stage <= Stage::Running || ledger.advertised => Some(Moment::AT_ONCE),
            Some(_) if ledger.stage <= Stage::Running && ledger.condemned.is_some() => Some(Moment::AT_ONCE),
            Some(held) if ledger.stage <= Stage::Running => held.renew_at,
            _ => None,
        }
    }

    /// A service that Consul denies outright has no token to move from.
    fn services_have_moved(&self) -> bool {
        self.is_registered || self.trouble.is_lasting(Area::Services)
    }

    /// The changes that the passing of time, or the end of other work, brings about.
    fn advance(&mut self, now: Moment) {
        if self.ledger.close_at.is_some_and(|due| due <= now) {
            self.wind_down(Stage::Closed);
        }
        let ledger = &mut self.ledger;
        let is_unwanted = ledger.stage >= Stage::Stopping && !ledger.advertised;
        if let Some(stale) =
            ledger.candidate.take_if(|held| is_unwanted || held.renew_at.is_some_and(|due| due <= now))
        {
            self.discard(stale);
        }
        if self.ledger.stage == Stage::Closed && is_unwanted {
            let alive = self.ledger.usable().cloned();
            self.ledger.current = None;
            self.ledger.retiring.extend(alive.map(|held| Retiring { held, logout_at: None }));
            self.ledger.retiring.iter_mut().for_each(|old| old.logout_at = Some(Moment::AT_ONCE));
        }
    }

    pub fn record(&mut self, action: Action, outcome: Outcome, now: Moment) {
        match (action, outcome) {
            (_, Outcome::LoggedIn { token, sent }) => {
                // Up to two thirds of its life, so a third is left for outages; replicas spread below that.
                let share = 2.0 / 3.0 - self.random.f64() / 15.0;
                let renew_at = token.lifetime.map(|lifetime| sent + lifetime.mul_f64(share));
                self.ledger.candidate = Some(Held { token, issued: sent, renew_at });
                (self.denied_since, self.retry.confirm) = (None, Backoff::default());
            }
            (Action::Confirm(_), Outcome::Done) => self.adopt_candidate(now),
            (Action::Confirm(_), Outcome::TokenNotFound) => self.candidate_denied(now),
            (Action::Write(_), Outcome::Done) => {
                (self.is_written, self.retry.write) = (!self.is_overwritten, Backoff::default());
                self.clear(Area::Files);
            }
            (Action::Notify(_), Outcome::Done) => self.notified(now),
            (Action::Register(_), Outcome::Done) => {
                (self.is_registered, self.retry.services) = (true, Backoff::default());
                self.clear(Area::Services);
            }
            (Action::Withdraw { .. }, Outcome::Done) => self.ledger.advertised = false,
            (Action::Logout(token), Outcome::Done) => {
                self.ledger.retiring.retain(|old| old.held.token != token);
                self.retry.logout = Backoff::default();
            }
            (Action::Withdraw { token, .. }, Outcome::TokenNotFound) => self.mark_dead(&token.accessor, now),
            (action, Outcome::Failed(fault)) => self.failed(&action, fault, now),
            (action, outcome) => unreachable!("{action:?} cannot end in {outcome:?}"),
        }
    }

    fn adopt_candidate(&mut self, now: Moment) {
        let ledger = &mut self.ledger;
        let Some(new) = ledger.candidate.take() else { return };
        let is_alive = ledger.usable().is_some();
        let condemned = ledger.condemned.take();
        if let Some(old) = ledger.current.replace(new) {
            let reason =
                condemned.unwrap_or(if old.has_expired(now) { Reason::Expired } else { Reason::Expiring });
            // The notice leaves the task at least half of what remains of a token that still works.
            let room = old.expires_at().filter(|_| is_alive).map_or(Duration::MAX, |end| end.since(now) / 2);
            let due = now + self.policy.splay.min(room).mul_f64(self.random.f64());
            ledger.notice_at = Some(ledger.notice_at.map_or(due, |pending| pending.min(due)));
            ledger.last_change = Some((now, reason));
            ledger.rotations = ledger.rotations.saturating_add(1);
            ledger.retiring.extend(is_alive.then_some(Retiring { held: old, logout_at: None }));
            self.replacements.spend(now);
        }
        (self.is_written, self.is_registered) = (false, false);
        self.retry = Retries { logout: self.retry.logout, ..Retries::default() };
        self.clear(Area::Login);
    }

    fn candidate_denied(&mut self, now: Moment) {
        if now.since(*self.denied_since.get_or_insert(now)) < CONFIRM_WITHIN {
            self.retry.confirm.fail(now, Duration::from_millis(500), &mut self.random);
        } else if let Some(denied) = self.ledger.candidate.take() {
            self.discard(denied);
            let fault =
                "Consul still denies a new token 10 s after the login: check replication between its servers";
            self.failed(&Action::Login(Urgency::Renewal), Cause::Unconfirmed.because(fault), now);
        }
    }

    /// For a token that the task has never seen.
    fn discard(&mut self, held: Held) {
        self.ledger.retiring.push(Retiring { held, logout_at: Some(Moment::AT_ONCE) });
    }

    /// The task knows its current token.
    fn release_predecessors(&mut self, now: Moment) {
        self.ledger.notice_at = None;
        for old in &mut self.ledger.retiring {
            old.logout_at.get_or_insert(now + self.policy.logout_delay);
        }
    }

    fn notified(&mut self, now: Moment) {
        self.release_predecessors(now);
        self.reports.extend(self.ledger.last_change.map(|(_, reason)| Report::Replaced(reason)));
        self.retry.notify = Backoff::default();
        self.clear(Area::Notice);
    }

    fn mark_dead(&mut self, accessor: &str, now: Moment) {
        if let Some(held) = self.ledger.usable().filter(|held| held.token.accessor == accessor) {
            self.ledger.condemned =
                Some(if held.has_expired(now) { Reason::Expired } else { Reason::Revoked });
        }
    }

    fn wind_down(&mut self, stage: Stage) {
        if self.ledger.stage <= Stage::Running {
            (self.retry.services, self.retry.login) = Default::default();
        }
        self.ledger.stage = self.ledger.stage.max(stage);
        self.ledger.notice_at = None;
    }

    fn failed(&mut self, action: &Action, fault: Fault, now: Moment) {
        // However long the trouble has lasted, try again several times before the token runs out.
        let life_left = self.ledger.usable().filter(|held| !held.has_expired(now)).and_then(Held::expires_at);
        let hurried =
            life_left.map_or(Duration::MAX, |end| (end.since(now) / 4).max(Duration::from_millis(250)));
        let (backoff, ceiling, area) = match action {
            Action::Login(Urgency::First) => (&mut self.retry.login, LONGEST_BACKOFF / 6, Some(Area::Login)),
            Action::Login(_) => (&mut self.retry.login, LONGEST_BACKOFF.min(hurried), Some(Area::Login)),
            Action::Confirm(_) => {
                (&mut self.retry.confirm, CONFIRM_WITHIN.min(hurried) / 2, Some(Area::Login))
            }
            Action::Write(_) => (&mut self.retry.write, LONGEST_BACKOFF / 6, Some(Area::Files)),
            Action::Notify(_) => (&mut self.retry.notify, LONGEST_BACKOFF, Some(Area::Notice)),
            Action::Register(_) | Action::Withdraw { .. } => {
                (&mut self.retry.services, LONGEST_BACKOFF, Some(Area::Services))
            }
            Action::Logout(_) => (&mut self.retry.logout, LONGEST_BACKOFF, None),
        };
        backoff.fail(now, ceiling, &mut self.random);
        let failures = backoff.failures;

        match action {
            // The agent may have dropped the services and not told the catalog: only a new round does.
            Action::Withdraw { .. } => self.is_registered = false,
            // To the back, so that a token that cannot be logged out holds up no other.
            Action::Logout(token) => self.ledger.retiring.sort_by_key(|old| old.held.token == *token),
            _ => {}
        }
        let is_refusal = !fault.is_transient() || fault.cause == Cause::Jwt;
        if self.ledger.stage >= Stage::Stopping && self.ledger.advertised && area.is_some() && is_refusal {
            self.cleanup_refusals += 1;
            if self.cleanup_refusals >= CLEANUP_REFUSALS {
                self.ledger.advertised = false;
                self.reports.push(Report::Abandoned(fault.clone()));
            }
        }
        if let Some(area) = area {
            self.raise(area, fault, failures);
        }
    }

    fn raise(&mut self, area: Area, fault: Fault, failures: u32) {
        let report = self.trouble.raise(area, fault, failures);
        self.report(report);
    }

    fn clear(&mut self, area: Area) {
        let report = self.trouble.clear(area);
        self.report(report);
    }

    /// At the start a fault is the start's own error, and after the stop there is no task to tell.
    fn report(&mut self, report: Option<Report>) {
        self.reports.extend(report.filter(|_| self.ledger.stage == Stage::Running));
    }
}
