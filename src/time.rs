//! A clock that survives a restart of the daemon, and the pure arithmetic of pacing.

use std::ops::Add;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// Milliseconds since boot. Unlike wall time it never steps; unlike `Instant` it can be stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(u64);

impl Moment {
    /// The boot itself, so whatever is due then is due now.
    pub const ZERO: Self = Self(0);

    pub fn now() -> Self {
        Self::ZERO + clock_gettime(ClockId::Boottime).try_into().unwrap_or_default()
    }

    pub fn rounded_down(self, step: Duration) -> Self {
        Self(self.0 - self.0 % step.as_millis() as u64)
    }

    /// The time from `earlier` to this moment, or zero if it is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(span.as_millis().try_into().unwrap_or(u64::MAX)))
    }
}

/// Where a loop gets the time. Timers are Tokio's, so a test that pauses Tokio passes a clock that follows it.
#[derive(Clone, Copy)]
pub struct Clock(pub fn() -> Moment);

impl Clock {
    pub const BOOT: Self = Self(Moment::now);

    pub fn now(self) -> Moment {
        (self.0)()
    }

    pub async fn sleep_until(self, moment: Moment) {
        let wait = moment.since(self.now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }
}

/// Exponential backoff whose jitter stays wide at the ceiling, when a fleet needs it most.
#[derive(Clone, Copy, Debug, Default)]
pub struct Backoff {
    pub failures: u32,
    pub due: Moment,
}

impl Backoff {
    const FIRST: Duration = Duration::from_millis(100);

    /// Returns the number of failures in a row.
    pub fn fail(&mut self, now: Moment, ceiling: Duration, random: &mut fastrand::Rng) -> u32 {
        let longest = Self::FIRST.saturating_mul(1 << self.failures.min(20)).min(ceiling);
        self.failures = self.failures.saturating_add(1);
        self.due = now + longest.mul_f64(0.5 + random.f64() / 2.0);
        self.failures
    }
}

/// Allows `burst` uses at once, and after that one for each `interval`.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    interval: Duration,
    burst: u32,
    paid_until: Moment,
}

impl Rate {
    pub const fn new(interval: Duration, burst: u32) -> Self {
        Self { interval, burst, paid_until: Moment::ZERO }
    }

    pub fn allowed_at(&self) -> Moment {
        Moment::ZERO + self.paid_until.since(Moment::ZERO + self.interval * (self.burst - 1))
    }

    pub fn spend(&mut self, now: Moment) {
        self.paid_until = self.paid_until.max(now) + self.interval;
    }
}

/// A [`Rate`] shared by async callers, who are served in order of arrival.
pub struct Pacer(tokio::sync::Mutex<Rate>);

impl Pacer {
    pub fn new(rate: Rate) -> Self {
        Self(rate.into())
    }

    pub async fn turn(&self) {
        let mut rate = self.0.lock().await;
        sleep_until(rate.allowed_at()).await;
        rate.spend(Moment::now());
    }
}

pub async fn sleep_until(moment: Moment) {
    Clock::BOOT.sleep_until(moment).await
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn backoff_settles_between_half_the_ceiling_and_the_ceiling(seed: u64, seconds in 1..100u64) {
            let (ceiling, mut random) = (Duration::from_secs(seconds), fastrand::Rng::with_seed(seed));
            let mut backoff = Backoff::default();
            for _ in 0..70 {
                backoff.fail(Moment::ZERO, ceiling, &mut random);
                prop_assert!(backoff.due.since(Moment::ZERO) <= ceiling);
            }
            prop_assert!(backoff.due.since(Moment::ZERO) >= ceiling / 2);
        }

        #[test]
        fn a_greedy_user_gets_the_burst_and_then_the_rate(burst in 1..20u32, extra in 0..20u32) {
            let interval = Duration::from_secs(3);
            let start = Moment::ZERO + Duration::from_secs(1000);
            let (mut rate, mut now) = (Rate::new(interval, burst), start);
            for _ in 0..burst + extra {
                now = now.max(rate.allowed_at());
                rate.spend(now);
            }
            prop_assert_eq!(now.since(start), interval * extra);
        }
    }
}
