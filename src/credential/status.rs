//! What an operator can see of a credential. None of it holds a secret.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::handle::Credential;
use crate::state::{Owner, Reason};

/// A relayed token whose JWT lasts less than this is worth a warning.
pub const SHORT_JWT_LIFE: Duration = Duration::from_secs(30 * 24 * 3600);
pub const LONG_TTL_ADVICE: &str = "Set ttl = \"8760h\" in the identity that Nomad logs in with, or in the servers' \
    service_identity and task_identity, and run the job again";

#[derive(Clone, Serialize, Deserialize)]
pub struct TokenStatus {
    #[serde(flatten)]
    pub owner: Owner,
    pub state: Condition,
    /// Nomad logged in for it, through the relay.
    pub relayed: bool,
    /// For such a token: how long its JWT can still replace it.
    pub jwt_expires_in_seconds: Option<u64>,
    pub accessor: Option<String>,
    /// All tokens that the record holds: the current one, one that is being confirmed, and old ones.
    pub held_accessors: Vec<String>,
    pub age_seconds: Option<u64>,
    pub expires_in_seconds: Option<u64>,
    pub rotations: u32,
    pub last_change_seconds_ago: Option<u64>,
    pub last_change_reason: Option<Reason>,
    pub pending_logouts: usize,
    pub pending_deregistrations: usize,
    pub fault: Option<String>,
    /// Set if the task's `secrets/` is not in memory, with the reason and the fix.
    pub secrets_on_disk: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Condition {
    Starting,
    Ok,
    Replacing,
    Degraded,
    /// Its companion has stopped, and may yet come back.
    Grace,
    /// A relayed token that has long been unused, and is replaced only on demand.
    Dormant,
    Stopping,
    Cleanup,
}

impl TokenStatus {
    pub fn is_in_use(&self) -> bool {
        self.accessor.is_some() && !matches!(self.state, Condition::Stopping | Condition::Cleanup)
    }
}

impl Credential {
    /// As far as the credential knows. The caller adds what its consumers know.
    pub fn status(&self, owner: Owner) -> TokenStatus {
        let (now, fault) = (self.clock.now(), self.worst_fault());
        self.state(|tokens| {
            let current = tokens.current.as_ref();
            let state = if fault.is_some() {
                Condition::Degraded
            } else if current.is_none() {
                Condition::Starting
            } else if tokens.replace_reason.is_some() {
                Condition::Replacing
            } else {
                Condition::Ok
            };
            TokenStatus {
                owner,
                state,
                relayed: false,
                jwt_expires_in_seconds: None,
                accessor: current.map(|issued| issued.token.accessor.clone()),
                held_accessors: tokens.accessors(),
                age_seconds: current.map(|issued| now.since(issued.issued_at).as_secs()),
                expires_in_seconds: current
                    .and_then(|issued| issued.expires_at())
                    .map(|end| end.since(now).as_secs()),
                rotations: tokens.rotations,
                last_change_seconds_ago: tokens.last_change.map(|(at, _)| now.since(at).as_secs()),
                last_change_reason: tokens.last_change.map(|(_, reason)| reason),
                pending_logouts: tokens.retiring.len(),
                pending_deregistrations: 0,
                fault: fault.map(|fault| fault.message),
                secrets_on_disk: None,
            }
        })
    }
}

/// A credential with its consumers, as `status` and `rotate` see it.
pub trait Kept: Send + Sync {
    fn credential(&self) -> &Credential;
    fn status(&self) -> TokenStatus;
    /// Whether the live token has reached those who use it.
    fn is_delivered(&self) -> bool;
    fn is_notice_pending(&self) -> bool;
    /// Ends a dormancy.
    fn wake(&self) {}
}
