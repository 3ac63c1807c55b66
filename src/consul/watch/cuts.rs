//! Telling a timeout on the way to Consul from any other failure of a blocking query.
//!
//! Some proxies and Consul releases cut a request after 30 s, and then waits must be shorter. A restart
//! of the agent also ends queries late in their wait, but it ends them all at one moment. A timeout
//! ends one query after another at the same age, so only that pattern shortens the waits.

use std::time::Duration;

use crate::time::Moment;

const SHORT_WAIT: Duration = Duration::from_secs(25);
/// A query that fails sooner than this would not be saved by a short wait.
const EARLIEST_CUT: Duration = Duration::from_secs(28);
/// Short waits cost up to 24 times the requests, so long ones are tried again after this time.
const SHORTENED_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct CutDetector {
    last_failure: Option<Failure>,
    shortened_until: Moment,
}

#[derive(Clone, Copy)]
struct Failure {
    at: Moment,
    query_age: Duration,
}

impl CutDetector {
    /// The wait to ask for, in place of `longest`.
    pub fn wait(&self, longest: Duration, now: Moment) -> Duration {
        if now < self.shortened_until { SHORT_WAIT } else { longest }
    }

    pub fn on_failure(&mut self, sent: Moment, now: Moment) {
        let query_age = now.since(sent);
        if query_age < EARLIEST_CUT {
            return;
        }
        if let Some(last) = self.last_failure {
            if sent < last.at {
                // Both queries were open at once, so one event may have ended them both.
                return;
            }
            // A cut may show only when the wait ends, and Consul adds up to a sixteenth to each wait.
            if query_age.abs_diff(last.query_age) <= last.query_age / 10 {
                self.shortened_until = now + SHORTENED_FOR;
            }
        }
        self.last_failure = Some(Failure { at: now, query_age });
    }

    /// A query that outlived the last failure's age shows that no timeout caused that failure.
    pub fn on_reply(&mut self, query_age: Duration) {
        if self.last_failure.is_some_and(|last| query_age > last.query_age) {
            self.last_failure = None;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG_WAIT: Duration = Duration::from_secs(600);

    fn at(second: u64) -> Moment {
        Moment::default() + Duration::from_secs(second)
    }

    /// Each pair is the second at which a query was sent, and that at which it failed.
    fn after(failures: &[(u64, u64)]) -> CutDetector {
        let mut cuts = CutDetector::default();
        for (sent, failed) in failures {
            cuts.on_failure(at(*sent), at(*failed));
        }
        cuts
    }

    #[test]
    fn restarts_of_the_agent_leave_the_waits_long() {
        let cuts = after(&[(0, 40), (1, 40), (2, 41), (45, 300), (46, 300)]);
        assert_eq!(cuts.wait(LONG_WAIT, at(301)), LONG_WAIT);
    }

    #[test]
    fn a_timeout_shortens_the_waits_for_an_hour_at_a_time() {
        let mut cuts = after(&[(0, 30), (5, 35), (31, 61)]);
        assert_eq!(cuts.wait(LONG_WAIT, at(62)), SHORT_WAIT);
        cuts.on_reply(SHORT_WAIT);
        assert_eq!(cuts.wait(LONG_WAIT, at(3700)), LONG_WAIT);
        cuts.on_failure(at(3700), at(3730));
        assert_eq!(cuts.wait(LONG_WAIT, at(3731)), SHORT_WAIT);
    }

    #[test]
    fn a_whole_wait_between_two_failures_shows_that_there_is_no_timeout() {
        let mut cuts = after(&[(0, 30)]);
        cuts.on_reply(LONG_WAIT);
        cuts.on_failure(at(700), at(730));
        assert_eq!(cuts.wait(LONG_WAIT, at(731)), LONG_WAIT);
    }
}
