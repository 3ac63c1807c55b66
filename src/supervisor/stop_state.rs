//! Stopping and restarting a process, with escalation. Pure: the time is an argument.

use super::protocol::KillPolicy;
use crate::config::Signal;
use crate::time::Moment;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Goal {
    #[default]
    Run,
    Restart,
    /// Beats a restart, whichever was asked for first.
    Stop,
}

#[derive(Debug, Default)]
pub struct StopState {
    pub goal: Goal,
    pub kill_at: Option<Moment>,
    /// The process was still running at its timeout.
    pub was_killed: bool,
}

impl StopState {
    /// The signal to send now, if any.
    pub fn request(
        &mut self,
        goal: Goal,
        KillPolicy { signal, timeout }: KillPolicy,
        now: Moment,
    ) -> Option<Signal> {
        let due = now + timeout;
        if goal < self.goal {
            return None;
        }
        if goal == self.goal {
            // Asking again can hurry the end, but cannot put it off.
            self.kill_at = self.kill_at.map(|pending| pending.min(due));
            return None;
        }
        self.goal = goal;
        self.kill_at = Some(due);
        if timeout.is_zero() { None } else { Some(signal) }
    }

    /// SIGKILL, once, when the timeout has passed.
    pub fn escalate(&mut self, now: Moment) -> Option<Signal> {
        if now < self.kill_at? {
            return None;
        }
        self.kill_at = None;
        self.was_killed = true;
        Some(Signal::KILL)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn within(seconds: u64) -> KillPolicy {
        KillPolicy { signal: Signal::INTERRUPT, timeout: Duration::from_secs(seconds) }
    }

    fn at(seconds: u64) -> Moment {
        Moment::ZERO + Duration::from_secs(seconds)
    }

    #[test]
    fn a_process_is_asked_once_and_killed_at_the_first_deadline() {
        let mut stop_state = StopState::default();
        assert_eq!(stop_state.request(Goal::Stop, within(5), at(0)), Some(Signal::INTERRUPT));
        assert_eq!(stop_state.request(Goal::Stop, within(5), at(3)), None);
        assert_eq!([4, 5, 6].map(|now| stop_state.escalate(at(now))), [None, Some(Signal::KILL), None]);
    }

    #[test]
    fn a_stop_overrides_a_restart_with_its_own_signal_and_timeout() {
        let mut stop_state = StopState::default();
        stop_state.request(Goal::Restart, within(5), at(0));
        assert_eq!(stop_state.request(Goal::Stop, within(30), at(1)), Some(Signal::INTERRUPT));
        assert_eq!(stop_state.request(Goal::Restart, within(0), at(2)), None);
        assert_eq!((stop_state.goal, stop_state.kill_at), (Goal::Stop, Some(at(31))));
    }
}
