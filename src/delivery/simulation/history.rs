//! One task's life in the simulation: ten minutes of faults, then a calm, then its stop.

use std::cell::Cell;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::world::{Defect, Facts, Part, SECOND, Stage, View, World};
use crate::consul::Health;
use crate::credential::{TokenEvent, keep_saved};
use crate::delivery::Delivery;
use crate::fault::Cause;
use crate::state::{DeliveryState, Registration};
use crate::time::{Clock, Moment};

const LIFETIME: Duration = Duration::from_secs(120);
/// A third of the lifetime, less the second over which retries are spread and the time that the calls take.
const LONGEST_SAFE_OUTAGE: u32 = 38;
const STORM: Duration = Duration::from_secs(600);
/// Longer than any fault or slow notice, with the backoff after it.
const CALM: Duration = Duration::from_secs(450);
/// The longest backoff and the limit on replacements, with time to spare.
const SETTLES_WITHIN: Duration = Duration::from_secs(60);
const TICK: Duration = Duration::from_secs(4);

thread_local! {
    static BOOT: Cell<Option<Instant>> = const { Cell::new(None) };
}

fn virtual_now() -> Moment {
    Moment::ZERO + 1000 * SECOND + BOOT.get().unwrap().elapsed()
}

#[derive(Debug, Default)]
pub struct Totals {
    pub notices: u64,
    pub crashes: u64,
    pub logouts: u64,
    pub expired_without_logout: u64,
}

/// Fails with the first broken promise, and its seed.
pub fn run_histories(seeds: Range<u64>, defect: Defect) -> Result<Totals, String> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let mut totals = Totals::default();
    for seed in seeds {
        runtime.block_on(async {
            BOOT.set(Some(Instant::now()));
            History::new(seed, defect)
                .run(&mut totals)
                .await
                .map_err(|promise| format!("{promise}, with seed {seed}"))
        })?;
    }
    Ok(totals)
}

struct History {
    world: World,
    splay: Duration,
    has_service: bool,
    /// Nothing is deleted, no call fails by chance, and outages are short and far apart. So no token may lapse.
    is_gentle: bool,
    began: Moment,
    is_abandoned: Arc<AtomicBool>,
}

/// Why a daemon's life ends.
#[derive(PartialEq)]
enum End {
    Finished,
    Crashed,
    OutOfTime,
}

impl History {
    fn new(seed: u64, defect: Defect) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let is_gentle = random.u8(..3) == 0;
        let facts =
            Facts { is_stormy: !is_gentle, has_slow_notices: random.u8(..3) == 0, ..Facts::default() };
        Self {
            splay: SECOND * random.u32(0..3) * 5,
            has_service: random.bool(),
            is_gentle,
            began: virtual_now(),
            is_abandoned: Arc::default(),
            world: World {
                clock: Clock(virtual_now),
                lifetime: (random.u8(..4) > 0).then_some(LIFETIME),
                logout_delay: SECOND * random.u32(0..3) * 30,
                defect,
                random: random.into(),
                facts: facts.into(),
                health: watch::Sender::new(Health::Reachable),
                consul_changed: Default::default(),
                turn: Default::default(),
            },
        }
    }

    async fn run(&self, totals: &mut Totals) -> Result<(), String> {
        let world = &self.world;
        loop {
            match self.run_daemon().await {
                End::Crashed => totals.crashes += 1,
                end => break world.require(end == End::Finished, "the credential never ends"),
            }
            let downtime = SECOND * world.below(if self.is_gentle { 2 } else { 100 });
            world.disturb(downtime);
            world.facts().may_repeat_notice = true;
            sleep(downtime).await;
        }
        let has_orphan = world.facts().catalog.is_some() && !self.is_abandoned.load(Relaxed);
        world.require(!has_orphan, "a service is left in the catalog");
        let accessors = Vec::from_iter(world.facts().tokens.keys().cloned());
        for accessor in accessors {
            let (is_logged_out, is_attempted, is_owed) = {
                let token = &world.facts().tokens[&accessor];
                (
                    token.is_logged_out,
                    token.is_logout_attempted,
                    token.is_recorded && !token.is_deleted && !token.is_logged_out,
                )
            };
            world.require(!is_owed || !world.is_alive(&accessor), "a token has leaked");
            // Only a fault may leave a token to its expiry.
            world.require(!is_owed || is_attempted || !self.is_gentle, "a token is left to expire");
            totals.logouts += u64::from(is_logged_out);
            totals.expired_without_logout += u64::from(is_owed);
        }
        totals.notices += world.facts().notices;
        world.facts().broken_promise.take().map_or(Ok(()), Err)
    }

    async fn run_daemon(&self) -> End {
        let world = &self.world;
        let services =
            Vec::from_iter(self.has_service.then(|| Registration::of(json!({"ID": "s", "Name": "s"}))));
        let stored = world.facts().stored.clone();
        let is_abandoned = self.is_abandoned.clone();
        let listener =
            move |event| _ = is_abandoned.fetch_or(matches!(event, TokenEvent::Abandoned { .. }), Relaxed);
        let is_first_daemon = !world.facts().may_repeat_notice;
        let state = stored.unwrap_or_else(|| DeliveryState::new(services, false));
        let seed = world.below(u32::MAX).into();
        let delivery = Delivery::new(state, self.splay, world.logout_delay, world.clock, seed, listener);
        // A later daemon learns from the supervisor how far the task has come. A start that was cut short is over.
        let stage = world.facts().stage;
        self.enter(
            &delivery,
            if stage == Stage::Starting && !is_first_daemon { Stage::Ended } else { stage },
        );

        let view = View { world, delivery: &delivery };
        tokio::select! {
            biased;
            () = delivery.run(&view, &view, &view, &view) => End::Finished,
            never = keep_saved(&delivery.credential, &view) => match never {},
            never = self.start_task(&delivery) => match never {},
            end = self.pass_time(&delivery) => end,
        }
    }

    fn enter(&self, delivery: &Delivery, stage: Stage) {
        self.world.facts().stage = stage;
        match stage {
            Stage::Starting => {}
            Stage::Running => delivery.task_started(),
            Stage::Stopping => delivery.task_stopping(),
            Stage::Ended => delivery.task_ended(),
        }
    }

    async fn start_task(&self, delivery: &Delivery) -> Infallible {
        let issued = delivery.credential.until_some(|| delivery.delivered()).await;
        let (stage, file) = {
            let facts = self.world.facts();
            (facts.stage, facts.file.clone())
        };
        if stage == Stage::Starting {
            self.world.require(file == Some(issued.token.accessor), "a start without its file");
            self.world.facts().known = file;
            delivery.notice.start_with(&delivery.credential, issued.serial);
            self.enter(delivery, Stage::Running);
        }
        std::future::pending().await
    }

    async fn pass_time(&self, delivery: &Delivery) -> End {
        let world = &self.world;
        let mut unstored_ticks = 0;
        loop {
            sleep(Duration::from_millis(world.below(2 * TICK.as_millis() as u32).into())).await;
            world.facts().has_abandoned_service = self.is_abandoned.load(Relaxed);
            self.check_tokens();
            let is_stored = world.facts().stored == Some(delivery.state());
            unstored_ticks = if is_stored || world.is_broken(Part::Disk) { 0 } else { unstored_ticks + 1 };
            world.require(unstored_ticks < 10, "the record is out of date");

            let age = world.clock.now().since(self.began);
            if age < STORM {
                self.inject_fault(delivery).await;
                // What a full disk has kept from the record is lost in a crash, and no design can help that.
                let has_lost_writes = delivery.credential.fault(crate::credential::Area::Store).is_some();
                if world.below(60) == 0
                    && !has_lost_writes
                    && !world.is_broken(Part::Disk)
                    && self.may_disturb()
                {
                    return End::Crashed;
                }
            } else if age < STORM + CALM {
                world.facts().is_stormy = false;
                world.facts().has_slow_notices = false;
            } else if world.facts().stage != Stage::Ended {
                self.check_settled(delivery).await;
                self.enter(delivery, Stage::Ended);
            } else if age > STORM + 2 * CALM {
                return End::OutOfTime;
            }
        }
    }

    fn has_settled(&self) -> bool {
        self.world.clock.now() > self.world.facts().disturbed_until + SETTLES_WITHIN
    }

    fn may_disturb(&self) -> bool {
        !self.is_gentle || self.has_settled()
    }

    async fn inject_fault(&self, delivery: &Delivery) {
        let world = &self.world;
        let current =
            delivery.credential.state(|state| state.current.clone()).map(|issued| issued.token.accessor);
        match (world.below(200), current) {
            (0..6, _) if self.may_disturb() => self.consul_outage().await,
            (6..10, _) => delivery.files.rewrite(&delivery.credential),
            (10..13, Some(current)) => {
                world.facts().tokens.get_mut(&current).unwrap().is_unwanted = true;
                delivery.credential.request_rotation();
            }
            (13..16, _) => self.break_part(Part::Disk, 200),
            (16..18, _) => self.break_part(Part::Logouts, 200),
            (18, _) if world.below(4) == 0 => {
                let is_running = world.facts().stage == Stage::Running;
                self.enter(
                    delivery,
                    if is_running && world.below(2) == 0 { Stage::Stopping } else { Stage::Ended },
                );
            }
            _ if self.is_gentle => {}
            (20..28, _) => {
                let newest_but = world.below(2) as usize;
                if let Some(token) = world.facts().tokens.values_mut().nth_back(newest_but) {
                    token.is_deleted = true;
                    token.is_unwanted = true;
                }
                world.disturb(Duration::ZERO);
                world.consul_changed.notify_waiters();
            }
            (28, _) => self.break_part(Part::Logins, 200),
            (29, _) => self.break_part(Part::Files, 100),
            (30, _) => self.break_part(Part::Notices, 100),
            _ => {}
        }
    }

    fn break_part(&self, part: Part, longest_seconds: u32) {
        let span = SECOND * self.world.below(longest_seconds + 1);
        self.world.facts().broken_until.insert(part, self.world.clock.now() + span);
        if matches!(part, Part::Consul | Part::Logins | Part::Files) {
            self.world.disturb(span);
        }
    }

    async fn consul_outage(&self) {
        let world = &self.world;
        self.break_part(Part::Consul, if self.is_gentle { LONGEST_SAFE_OUTAGE } else { 150 });
        world.health.send_replace(Health::Unreachable(Cause::Unreachable.because("down")));
        while world.is_broken(Part::Consul) {
            let until = world.facts().broken_until[&Part::Consul];
            world.clock.sleep_until(until.min(world.clock.now() + TICK)).await;
            self.check_tokens();
        }
        world.health.send_replace(Health::Reachable);
        world.consul_changed.notify_waiters();
    }

    fn check_tokens(&self) {
        let world = &self.world;
        let (stage, file, known, has_slow_notices) = {
            let facts = world.facts();
            (facts.stage, facts.file.clone(), facts.known.clone(), facts.has_slow_notices)
        };
        let is_alive =
            |token: &Option<String>| token.as_ref().is_some_and(|accessor| world.is_alive(accessor));
        if stage == Stage::Running && (self.is_gentle || self.has_settled()) {
            world.require(is_alive(&file), "the files hold a dead token");
        }
        let is_storm = world.clock.now().since(self.began) < STORM;
        if stage == Stage::Running && self.is_gentle && is_storm && !has_slow_notices {
            world.require(is_alive(&known), "the task's token has lapsed");
        }
    }

    /// After the calm, a running task knows a live token, and its service has one.
    async fn check_settled(&self, delivery: &Delivery) {
        let world = &self.world;
        if world.facts().stage != Stage::Running {
            return;
        }
        // The calm may end in the middle of a renewal.
        for _ in 0..15 {
            let (file, known, catalog) = {
                let facts = world.facts();
                (facts.file.clone(), facts.known.clone(), facts.catalog.clone())
            };
            let live = delivery.credential.live_token().map(|issued| issued.token.accessor);
            if live.is_some() && file == live && known == live && (catalog == live || !self.has_service) {
                return world
                    .require(delivery.credential.worst_fault().is_none(), "a fault outlasts its cause");
            }
            sleep(SECOND).await;
        }
        world.require(false, "the task is left without a token");
    }
}
