//! What is known and owed for one task's tokens. It is stored before every action that relies on it.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::consul::Token;
use crate::time::Moment;

/// The task's choices.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Policy {
    pub splay: Duration,
    pub logout_delay: Duration,
    pub has_services: bool,
}

/// Every token that we hold is in exactly one of `candidate`, `current` and `retiring`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ledger {
    pub stage: Stage,
    /// Logged in, and not yet confirmed.
    pub candidate: Option<Held>,
    /// The task's token.
    pub current: Option<Held>,
    /// Why `current` must go before its time.
    pub condemned: Option<Reason>,
    pub retiring: Vec<Retiring>,
    /// When the task is to hear of `current`, if it has not yet.
    pub notice_at: Option<Moment>,
    /// Consul may hold the task's services.
    pub advertised: bool,
    /// The end of the grace that follows a companion's stop.
    pub close_at: Option<Moment>,
    pub rotations: u32,
    pub last_change: Option<(Moment, Reason)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Starting,
    Running,
    /// The services go, and the process keeps its token for as long as it takes to stop.
    Stopping,
    Closed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Held {
    pub token: Token,
    /// When the login was sent, which is no later than when Consul made the token.
    pub issued: Moment,
    pub renew_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Retiring {
    pub held: Held,
    /// `None` while the task has yet to be told of the successor.
    pub logout_at: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    Expiring,
    Expired,
    Revoked,
    Requested,
}

impl Held {
    pub fn expires_at(&self) -> Option<Moment> {
        self.token.lifetime.map(|lifetime| self.issued + lifetime)
    }

    pub fn has_expired(&self, now: Moment) -> bool {
        self.expires_at().is_some_and(|end| end <= now)
    }
}

impl Ledger {
    /// `current`, unless it is known to be dead.
    pub fn usable(&self) -> Option<&Held> {
        self.current.as_ref().filter(|_| !matches!(self.condemned, Some(Reason::Revoked | Reason::Expired)))
    }

    pub fn holds_tokens(&self) -> bool {
        self.candidate.is_some() || self.current.is_some() || !self.retiring.is_empty()
    }

    /// No task outlives a reboot, and every stored moment belongs to the boot before.
    pub fn after_reboot(&mut self) {
        self.stage = Stage::Closed;
        self.last_change = None;
        let retiring = self.retiring.iter_mut().map(|old| &mut old.held);
        for held in self.candidate.iter_mut().chain(&mut self.current).chain(retiring) {
            held.issued = Moment::AT_ONCE;
        }
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Expiring => "it was due to expire",
            Self::Expired => "it had expired",
            Self::Revoked => "it was deleted in Consul",
            Self::Requested => "an operator asked",
        })
    }
}
