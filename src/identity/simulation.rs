//! The promises, checked over seeded histories on a virtual clock. At any step Consul may fail, lose a
//! reply or delete a token, and the plugin may crash and come back with only its stored ledger.

use std::collections::BTreeMap;
use std::time::Duration;

use super::machine::{Action, Command, Machine, Outcome, Step};
use super::{Ledger, Policy, Stage};
use crate::consul::{Home, Scope, Token};
use crate::fault::Cause;
use crate::secret::Secret;
use crate::time::Moment;

const HISTORIES: u64 = 10_000;
const SECOND: Duration = Duration::from_secs(1);
const LIFETIME: Duration = Duration::from_secs(120);
/// The faults of a history end here. Then comes a calm, and then the stop.
const STORM: Duration = Duration::from_secs(600);
const CALM: Duration = Duration::from_secs(100);

/// What Consul and the task know of a token.
#[derive(Default)]
struct Minted {
    born: Moment,
    is_deleted: bool,
    /// An operator deleted it, or asked for another.
    is_unwanted: bool,
    is_confirmed: bool,
    /// Its login reached the disk. Any other token is the leak that no client can prevent.
    is_recorded: bool,
}

struct World {
    random: fastrand::Rng,
    now: Moment,
    policy: Policy,
    lifetime: Option<Duration>,
    /// Nothing is deleted and every outage is short, so the task's token must never lapse.
    is_gentle: bool,
    is_stormy: bool,

    machine: Machine,
    stored: Ledger,

    tokens: BTreeMap<String, Minted>,
    down_until: Moment,
    /// The token that the agent keeps the service in the catalog with.
    catalog: Option<String>,

    stage: Stage,
    file: Option<String>,
    /// The token that the process uses: the one it started with, or was last told of.
    known: Option<String>,
    /// Until when the process may still use each token that it had before.
    switching: BTreeMap<String, Moment>,
    may_repeat_notice: bool,
    notices: u32,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let policy = Policy {
            splay: SECOND * random.u32(0..3) * 5,
            logout_delay: SECOND * random.u32(0..3) * 30,
            has_services: random.bool(),
        };
        Self {
            now: Moment::AT_ONCE + 1000 * SECOND,
            policy,
            lifetime: Some(LIFETIME).filter(|_| random.u8(..4) > 0),
            is_gentle: random.u8(..3) == 0,
            is_stormy: true,
            machine: Machine::new(Ledger::default(), policy, seed),
            stored: Ledger::default(),
            tokens: BTreeMap::new(),
            down_until: Moment::AT_ONCE,
            catalog: None,
            stage: Stage::Starting,
            file: None,
            known: None,
            switching: BTreeMap::new(),
            may_repeat_notice: false,
            notices: 0,
            random,
        }
    }

    fn chance(&mut self, one_in: u32) -> bool {
        self.is_stormy && self.random.u32(..one_in) == 0
    }

    fn is_alive(&self, accessor: &str) -> bool {
        let token = &self.tokens[accessor];
        !token.is_deleted && self.lifetime.is_none_or(|lifetime| self.now < token.born + lifetime)
    }

    fn store(&mut self) {
        self.stored = self.machine.ledger().clone();
        if let Some(held) = &self.stored.candidate {
            self.tokens.get_mut(&held.token.accessor).unwrap().is_recorded = true;
        }
    }

    /// Returns whether it did. The next plugin learns from the supervisor how far the task has come.
    fn may_crash(&mut self) -> bool {
        if !self.chance(40) {
            return false;
        }
        self.now = self.now + self.pause();
        self.machine = Machine::new(self.stored.clone(), self.policy, self.random.u64(..));
        self.may_repeat_notice = true;
        self.enter(if self.stage == Stage::Starting { Stage::Closed } else { self.stage });
        true
    }

    fn pause(&mut self) -> Duration {
        SECOND * self.random.u32(..if self.is_gentle { 3 } else { 200 })
    }

    fn enter(&mut self, stage: Stage) {
        self.stage = stage;
        let command = match stage {
            Stage::Starting | Stage::Running => Command::Started,
            Stage::Stopping => Command::Stopping,
            Stage::Closed => Command::Close,
        };
        self.machine.command(command, self.now);
    }

    /// What happens around the plugin, also while an action is under way.
    fn stir(&mut self) {
        if self.chance(30) {
            self.down_until = self.now + self.pause();
            self.machine.command(Command::Outage(Cause::Unreachable.because("down")), self.now);
        }
        if self.chance(40) {
            self.machine.command(Command::Rewrite, self.now);
        }
        if !self.is_gentle && self.chance(25) {
            let victim = self.random.usize(1..3);
            if let Some(token) = self.tokens.values_mut().nth_back(victim - 1) {
                (token.is_deleted, token.is_unwanted) = (true, true);
            }
        }
        let current = self.machine.ledger().current.as_ref().map(|held| held.token.accessor.clone());
        if let Some(current) = current {
            if self.chance(60) {
                self.tokens.get_mut(&current).unwrap().is_unwanted = true;
                self.machine.command(Command::Rotate, self.now);
            }
            if self.now >= self.down_until && !self.is_alive(&current) {
                self.machine.command(Command::Dead(current), self.now);
            }
        }
        if self.stage == Stage::Starting
            && let Some(token) = self.machine.delivered()
        {
            assert_eq!(self.file.as_ref(), Some(&token.accessor), "a start without its file");
            self.known = self.file.clone();
            self.machine.command(Command::Taken, self.now);
            self.enter(Stage::Running);
        }
        if self.chance(1000) {
            let next = if self.stage == Stage::Running && self.random.bool() {
                Stage::Stopping
            } else {
                Stage::Closed
            };
            self.enter(next.max(self.stage));
        }
    }

    /// Checks what must hold at the moment when the machine asks for `action`.
    fn judge(&self, action: &Action) {
        match action {
            Action::Login(_) => {
                let Some(current) = &self.stored.current else { return };
                let token = &self.tokens[&current.token.accessor];
                let is_old = self.lifetime.is_some_and(|life| self.now >= token.born + life.mul_f64(0.59));
                assert!(token.is_unwanted || is_old, "a sound token is being replaced");
            }
            Action::Write(token) | Action::Register(token) => {
                assert!(self.tokens[&token.accessor].is_confirmed, "an unconfirmed token is handed out");
            }
            Action::Notify(token) => {
                assert_eq!(self.file.as_ref(), Some(&token.accessor), "a notice before the file");
                assert!(self.known != self.file || self.may_repeat_notice, "a notice without a change");
            }
            Action::Logout(Token { accessor, .. }) if self.is_alive(accessor) => {
                assert!(self.catalog.as_ref() != Some(accessor), "the service loses its token");
                let is_switching = self.switching.get(accessor).is_some_and(|until| self.now < *until);
                let is_in_use = self.known.as_ref() == Some(accessor) || is_switching;
                assert!(self.stage == Stage::Closed || !is_in_use, "the task loses its token");
            }
            _ => {}
        }
    }

    fn perform(&mut self, action: &Action) -> Outcome {
        let failed = || Outcome::Failed(Cause::Unreachable.because("no reply"));
        let is_local = matches!(action, Action::Write(_) | Action::Notify(_));
        if (!is_local && self.now < self.down_until) || self.chance(12) {
            return failed();
        }
        let outcome = self.apply(action);
        if !is_local && self.chance(20) { failed() } else { outcome }
    }

    fn apply(&mut self, action: &Action) -> Outcome {
        match action {
            Action::Login(_) => {
                let accessor = format!("{:05}", self.tokens.len());
                self.tokens.insert(accessor.clone(), Minted { born: self.now, ..Minted::default() });
                let (secret, lifetime) = (Secret::new(&accessor), self.lifetime);
                let token = Token { accessor, secret, lifetime, home: Home::Local, scope: Scope::default() };
                return Outcome::LoggedIn { token, sent: self.now };
            }
            Action::Confirm(Token { accessor, .. }) => {
                if !self.is_alive(accessor) || self.chance(4) {
                    return Outcome::TokenNotFound;
                }
                self.tokens.get_mut(accessor).unwrap().is_confirmed = true;
            }
            Action::Write(token) => self.file = Some(token.accessor.clone()),
            Action::Notify(token) => {
                let until = self.now + self.policy.logout_delay;
                let old = self.known.replace(token.accessor.clone()).filter(|old| *old != token.accessor);
                self.switching.extend(old.map(|old| (old, until)));
                (self.may_repeat_notice, self.notices) = (false, self.notices + 1);
            }
            Action::Register(token) if self.is_alive(&token.accessor) => {
                self.catalog = Some(token.accessor.clone())
            }
            Action::Register(_) => return Outcome::Failed(Cause::Unconfirmed.because("ACL not found")),
            Action::Withdraw { token, .. } if !self.is_alive(&token.accessor) => {
                return Outcome::TokenNotFound;
            }
            Action::Withdraw { token, register_first } => {
                // The agent removes the entry with the token that registered it, if that still lives.
                let by =
                    self.catalog.take().map(|by| if *register_first { token.accessor.clone() } else { by });
                self.catalog = by.filter(|by| !self.is_alive(by));
            }
            Action::Logout(token) => self.tokens.get_mut(&token.accessor).unwrap().is_deleted = true,
        }
        Outcome::Done
    }

    /// Runs the machine as a lease does. Returns whether it has finished.
    fn run_for(&mut self, span: Duration) -> bool {
        let end = self.now + span;
        while self.now < end {
            self.stir();
            if let (true, Stage::Running, Some(known)) = (self.is_gentle, self.stage, &self.known) {
                assert!(self.is_alive(known), "the task's token has lapsed");
            }
            let step = self.machine.next(self.now);
            if self.may_crash() {
                continue;
            }
            self.store();
            match step {
                Step::Finished => return true,
                Step::Wait(due) => self.now = due.unwrap_or(end).min(self.now + 10 * SECOND),
                Step::Do(action) => {
                    self.judge(&action);
                    let outcome = self.perform(&action);
                    self.now = self.now + Duration::from_millis(self.random.u64(1..50));
                    self.stir();
                    if !self.may_crash() {
                        self.machine.record(action, outcome, self.now);
                        self.store();
                    }
                }
            }
        }
        false
    }

    fn live(&mut self) {
        let mut is_finished = self.run_for(STORM);
        (self.is_stormy, self.down_until) = (false, Moment::AT_ONCE);
        if self.stage == Stage::Running {
            self.run_for(CALM);
            // The calm may end in the middle of a renewal.
            let is_settled =
                |world: &Self| world.known == world.file && world.is_alive(world.known.as_ref().unwrap());
            assert!(
                (0..15).any(|_| !self.run_for(SECOND) && is_settled(self)),
                "the task is left without a token"
            );
            assert_eq!(self.catalog.as_ref().is_some_and(|by| self.is_alive(by)), self.policy.has_services);
        }
        self.enter(Stage::Closed);
        is_finished |= self.run_for(CALM);
        assert!(is_finished, "the lease never ends: {:?}", self.machine);
        assert_eq!(self.catalog, None, "a service is left in the catalog");
        for (accessor, token) in &self.tokens {
            assert!(token.is_deleted || !token.is_recorded || !self.is_alive(accessor), "a token has leaked");
        }
    }
}

#[test]
fn the_promises_hold_in_every_history() {
    let mut notices = 0;
    for seed in 0..HISTORIES {
        let history = std::panic::catch_unwind(|| {
            let mut world = World::new(seed);
            world.live();
            u64::from(world.notices)
        });
        notices += history.unwrap_or_else(|_| panic!("in the history with seed {seed}"));
    }
    assert!(notices > 3 * HISTORIES, "the histories are too tame: {notices} notices");
}
