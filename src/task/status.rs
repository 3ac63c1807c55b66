//! What an operator can see of a task.

use serde::{Deserialize, Serialize};

use super::token::{TaskToken, secrets_on_disk_advice};
use crate::credential::{Condition, Credential, Kept, TokenStatus};
use crate::state::Owner;

/// A running task for which no token is kept.
#[derive(Serialize, Deserialize)]
pub struct OtherTask {
    #[serde(flatten)]
    pub owner: Owner,
    pub is_companion: bool,
}

impl Kept for TaskToken {
    fn credential(&self) -> &Credential {
        &self.delivery.credential
    }

    fn status(&self) -> TokenStatus {
        let delivery = &self.delivery;
        let mut status = delivery.credential.status(Owner::clone(&self.spec.owner));
        status.state = match status.state {
            _ if delivery.has_task_ended() => Condition::Cleanup,
            _ if delivery.is_stopping() => Condition::Stopping,
            Condition::Ok | Condition::Replacing if self.close_at().is_some() => Condition::Grace,
            Condition::Ok if self.is_notice_pending() => Condition::Replacing,
            state => state,
        };
        if status.state == Condition::Cleanup && status.accessor.is_some() {
            status.pending_logouts += 1;
        }
        status.pending_deregistrations = delivery.services.pending_deregistrations();
        if self.has_secrets_on_disk() {
            status.secrets_on_disk = Some(secrets_on_disk_advice().into());
        }
        status
    }

    fn is_notice_pending(&self) -> bool {
        self.delivery.credential.state(|tokens| self.delivery.notice.is_pending(tokens))
    }

    fn is_delivered(&self) -> bool {
        self.delivery.delivered().is_some()
    }
}
