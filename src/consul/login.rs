//! A login, and what it says about itself.

use serde::{Deserialize, Serialize};

use crate::secret::Secret;
use crate::state::Owner;

pub struct Login<'a> {
    pub jwt: &'a Secret,
    /// The task's choice, if it made one.
    pub auth_method: Option<&'a str>,
    pub owner: &'a Owner,
    pub urgency: Urgency,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// A task waits to start.
    First,
    Renewal,
}

/// Consul keeps it in the token's description, where `sweep` reads it.
#[derive(Serialize, Deserialize)]
pub(super) struct Meta {
    requested_by: String,
    node_id: String,
    namespace: String,
    job: String,
    alloc_id: String,
    task: String,
}

impl Meta {
    pub fn of(owner: &Owner) -> Self {
        let Owner { node_id, namespace, job, alloc_id, task } = owner.clone();
        Self { requested_by: crate::BINARY.into(), node_id, namespace, job, alloc_id, task }
    }
}

impl Owner {
    /// `None` for any token that keeper did not log in for.
    pub fn from_description(description: &str) -> Option<Self> {
        let meta = serde_json::from_str(description.strip_prefix("token created via login: ")?).ok()?;
        let Meta { requested_by, node_id, namespace, job, alloc_id, task } = meta;
        (requested_by == crate::BINARY).then_some(Self { node_id, namespace, job, alloc_id, task })
    }
}
