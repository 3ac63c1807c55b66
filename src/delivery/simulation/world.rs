//! Consul, the task and the disk, as the simulation plays them. Each checks the promises at every call.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Notify, watch};
use tokio::time::sleep;

use crate::consul::{Health, Urgency};
use crate::credential::{Issuer, Store};
use crate::delivery::services::Catalog;
use crate::delivery::{Delivery, FileWriter, Notified, Notifier};
use crate::fault::{Cause, Fault};
use crate::secret::Secret;
use crate::state::{DeliveryState, Home, Registration, Scope, Token};
use crate::time::{Clock, Moment};

pub const SECOND: Duration = Duration::from_secs(1);

/// A fault of design that the simulation must be able to find.
#[derive(Clone, Copy, PartialEq)]
pub enum Defect {
    None,
    /// Logins, writes, notices and registrations take turns.
    OneActionAtATime,
    /// A failed write of the record is tried again only when the record changes.
    NoStoreRetry,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Consul,
    /// These logins are refused, as when the task's role is gone.
    Logins,
    Logouts,
    Files,
    Notices,
    Disk,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Stage {
    #[default]
    Starting,
    Running,
    Stopping,
    Ended,
}

/// What Consul knows of a token.
#[derive(Default)]
pub struct Minted {
    pub born: Moment,
    pub is_deleted: bool,
    pub is_logged_out: bool,
    pub is_logout_attempted: bool,
    /// An operator deleted it, or asked for another.
    pub is_unwanted: bool,
    pub is_confirmed: bool,
    /// It reached the disk. Any other token is the leak that no client can prevent.
    pub is_recorded: bool,
}

#[derive(Default)]
pub struct Facts {
    pub tokens: BTreeMap<String, Minted>,
    /// The token that the agent keeps the service in the catalog with, and whether the agent still has the service.
    pub catalog: Option<String>,
    pub agent_has_service: bool,
    pub stage: Stage,
    pub file: Option<String>,
    /// The token that the process uses: the one that it started with, or last heard of.
    pub known: Option<String>,
    /// Until when the process may still use each token that it had before.
    pub switching: BTreeMap<String, Moment>,
    pub may_repeat_notice: bool,
    pub has_abandoned_service: bool,
    pub notices: u64,
    pub stored: Option<DeliveryState>,
    pub last_attempted: Option<DeliveryState>,
    pub broken_until: BTreeMap<Part, Moment>,
    /// The end of the latest trouble that can keep a token from the files. A slow notice is none.
    pub disturbed_until: Moment,
    /// Single calls fail, lose their replies and are slow.
    pub is_stormy: bool,
    pub has_slow_notices: bool,
    pub broken_promise: Option<String>,
}

pub struct World {
    pub clock: Clock,
    pub lifetime: Option<Duration>,
    pub logout_delay: Duration,
    pub defect: Defect,
    pub random: RefCell<fastrand::Rng>,
    pub facts: RefCell<Facts>,
    pub health: watch::Sender<Health>,
    /// A token was deleted, or Consul is back.
    pub consul_changed: Notify,
    pub turn: Mutex<()>,
}

impl World {
    pub fn facts(&self) -> RefMut<'_, Facts> {
        self.facts.borrow_mut()
    }

    pub fn below(&self, bound: u32) -> u32 {
        self.random.borrow_mut().u32(..bound)
    }

    pub fn require(&self, holds: bool, promise: &str) {
        if !holds {
            self.facts().broken_promise.get_or_insert(format!("{promise}, at {:?}", self.clock.now()));
        }
    }

    pub fn is_alive(&self, accessor: &str) -> bool {
        let token = &self.facts().tokens[accessor];
        let has_expired = self.lifetime.is_some_and(|lifetime| token.born + lifetime <= self.clock.now());
        !token.is_deleted && !token.is_logged_out && !has_expired
    }

    pub fn is_broken(&self, part: Part) -> bool {
        self.facts().broken_until.get(&part).is_some_and(|until| self.clock.now() < *until)
    }

    pub fn disturb(&self, span: Duration) {
        let mut facts = self.facts();
        facts.disturbed_until = facts.disturbed_until.max(self.clock.now() + span);
    }

    fn chance(&self, one_in: u32) -> bool {
        let is_stormy = self.facts().is_stormy;
        is_stormy && self.below(one_in) == 0
    }

    async fn take_turn(&self) -> Option<MutexGuard<'_, ()>> {
        if self.defect == Defect::OneActionAtATime { Some(self.turn.lock().await) } else { None }
    }

    /// One call to a part of the world: it takes time, and may fail before or after it has had its effect.
    async fn call<T>(&self, part: Part, effect: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        let _turn = self.take_turn().await;
        let mut delay = Duration::from_millis(self.below(50).into());
        if self.chance(30) {
            delay = SECOND * self.below(10);
            self.disturb(delay);
        }
        sleep(delay).await;
        let is_remote = part != Part::Files;
        if part == Part::Logins && self.is_broken(part) {
            return Err(Cause::BindingRule.because("refused"));
        }
        if self.is_broken(part) || (is_remote && self.is_broken(Part::Consul)) || self.chance(15) {
            self.disturb(Duration::ZERO);
            return Err(Cause::Unreachable.because("no reply"));
        }
        let outcome = effect();
        if is_remote && self.chance(25) {
            self.disturb(Duration::ZERO);
            return Err(Cause::Unreachable.because("the reply is lost"));
        }
        outcome
    }

    fn require_confirmed(&self, token: &Token) {
        let is_confirmed = self.facts().tokens[&token.accessor].is_confirmed;
        self.require(is_confirmed, "an unconfirmed token is handed out");
    }
}

/// The world as one daemon sees it.
pub struct View<'a> {
    pub world: &'a World,
    pub delivery: &'a Delivery,
}

impl Issuer for View<'_> {
    async fn login(&self, _: Urgency) -> Result<Token, Fault> {
        let world = self.world;
        if let Some(current) = self.delivery.credential.state(|state| state.current.clone()) {
            let (born, is_unwanted) = {
                let token = &world.facts().tokens[&current.token.accessor];
                (token.born.min(current.issued_at), token.is_unwanted)
            };
            let is_old = world.lifetime.is_some_and(|life| world.clock.now() >= born + life.mul_f64(0.59));
            world.require(is_unwanted || is_old, "a sound token is being replaced");
        }
        let mint = || {
            let mut facts = world.facts();
            let accessor = format!("{:05}", facts.tokens.len());
            facts.tokens.insert(accessor.clone(), Minted { born: world.clock.now(), ..Minted::default() });
            let (secret, lifetime) = (Secret::new(&accessor), world.lifetime);
            Ok(Token { accessor, secret, lifetime, home: Home::Local, scope: Scope::default() })
        };
        world.call(Part::Logins, mint).await
    }

    async fn confirm(&self, token: &Token) -> Result<bool, Fault> {
        let world = self.world;
        let confirm = || {
            let is_known = world.is_alive(&token.accessor) && !world.chance(4);
            world.facts().tokens.get_mut(&token.accessor).unwrap().is_confirmed |= is_known;
            Ok(is_known)
        };
        world.call(Part::Consul, confirm).await
    }

    async fn logout(&self, Token { accessor, .. }: &Token) -> Result<(), Fault> {
        let world = self.world;
        if world.is_alive(accessor) {
            let (keeps_service, is_in_use) = {
                let facts = world.facts();
                let is_switching =
                    facts.switching.get(accessor).is_some_and(|until| world.clock.now() < *until);
                let is_held = [&facts.known, &facts.file].contains(&&Some(accessor.clone()));
                let keeps_service = facts.catalog.as_ref() == Some(accessor) && !facts.has_abandoned_service;
                (keeps_service, facts.stage != Stage::Ended && (is_held || is_switching))
            };
            world.require(!keeps_service, "the service loses its token");
            world.require(!is_in_use, "the task loses its token");
        }
        world.facts().tokens.get_mut(accessor).unwrap().is_logout_attempted = true;
        let log_out = || {
            world.facts().tokens.get_mut(accessor).unwrap().is_logged_out = true;
            Ok(())
        };
        world.call(Part::Logouts, log_out).await
    }

    async fn until_dead(&self, token: &Token) {
        let world = self.world;
        while world.is_alive(&token.accessor) || world.is_broken(Part::Consul) {
            let _ = tokio::time::timeout(5 * SECOND, world.consul_changed.notified()).await;
        }
    }

    fn health(&self, _: Home) -> watch::Receiver<Health> {
        self.world.health.subscribe()
    }
}

impl FileWriter for View<'_> {
    async fn write(&self, token: &Token) -> Result<(), Fault> {
        self.world.require_confirmed(token);
        let write = || {
            self.world.facts().file = Some(token.accessor.clone());
            Ok(())
        };
        self.world.call(Part::Files, write).await
    }
}

impl Notifier for View<'_> {
    async fn notify(&self, token: &Token, id: &str) -> Result<Notified, Fault> {
        let (world, accessor) = (self.world, Some(token.accessor.clone()));
        let is_complete = id == token.accessor;
        let (file, known, may_repeat) = {
            let facts = world.facts();
            (facts.file.clone(), facts.known.clone(), facts.may_repeat_notice)
        };
        world.require(file >= accessor || !is_complete, "a notice before the file");
        world.require(known != accessor || may_repeat, "a notice without a change");

        let _turn = world.take_turn().await;
        if world.is_broken(Part::Notices) || world.chance(15) {
            return Err(Cause::Node.because("the supervisor does not answer"));
        }
        let has_slow_notices = world.facts().has_slow_notices;
        if has_slow_notices {
            sleep(SECOND * world.below(200)).await;
        }
        let mut facts = world.facts();
        if let Some(old) = known.filter(|old| *old != token.accessor && is_complete) {
            facts.switching.insert(old, world.clock.now() + world.logout_delay);
        }
        facts.known = accessor;
        facts.may_repeat_notice = !is_complete;
        facts.notices += 1;
        Ok(Notified::Yes(None))
    }
}

impl Catalog for View<'_> {
    async fn register(&self, token: &Token, _: &Registration) -> Result<(), Fault> {
        let world = self.world;
        world.require_confirmed(token);
        let register = || {
            if !world.is_alive(&token.accessor) {
                return Err(Cause::Unconfirmed.because("ACL not found"));
            }
            let mut facts = world.facts();
            facts.catalog = Some(token.accessor.clone());
            facts.agent_has_service = true;
            Ok(())
        };
        world.call(Part::Consul, register).await
    }

    /// The agent takes any token from its cache, and removes the entry with the one that registered it.
    async fn deregister(&self, _: &Token, _: &Registration) -> Result<(), Fault> {
        let world = self.world;
        let deregister = || {
            let registered_with = world.facts().catalog.clone();
            let had_service = std::mem::take(&mut world.facts().agent_has_service);
            if had_service && registered_with.is_some_and(|accessor| world.is_alive(&accessor)) {
                world.facts().catalog = None;
            }
            Ok(())
        };
        world.call(Part::Consul, deregister).await
    }

    async fn is_alive(&self, token: &Token) -> Result<bool, Fault> {
        self.world.call(Part::Consul, || Ok(self.world.is_alive(&token.accessor))).await
    }
}

impl Store for View<'_> {
    async fn save(&self) -> anyhow::Result<()> {
        let (world, state) = (self.world, Some(self.delivery.state()));
        let is_new_attempt = world.facts().last_attempted != state;
        if world.facts().stored == state || (world.defect == Defect::NoStoreRetry && !is_new_attempt) {
            return Ok(());
        }
        sleep(Duration::from_millis(world.below(300).into())).await;
        world.facts().last_attempted = state.clone();
        anyhow::ensure!(!world.is_broken(Part::Disk), "the disk is full");
        let mut facts = world.facts();
        for accessor in state.iter().flat_map(|state| state.tokens.accessors()) {
            facts.tokens.get_mut(&accessor).unwrap().is_recorded = true;
        }
        facts.stored = state;
        Ok(())
    }
}
