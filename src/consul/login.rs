//! A login, and what it says about itself.

use std::collections::BTreeMap;

use super::refusal::Refusal;
use crate::BINARY;
use crate::fault::Fault;
use crate::secret::Secret;
use crate::state::{Owner, Scope, Token};

/// It has the form of a signed JWT, so Consul finds the auth method and fetches Nomad's keys before it refuses it.
/// A login with it tries both, and needs no token and makes none.
pub const UNSIGNED_JWT: &str = "eyJhbGciOiJSUzI1NiJ9.e30.AA";

pub struct Login<'a> {
    pub jwt: &'a Secret,
    /// The task's choice, if it made one.
    pub auth_method: Option<&'a str>,
    /// Where the auth method is. Each part falls back on the plugin's option.
    pub scope: Scope,
    pub owner: &'a Owner,
    pub urgency: Urgency,
    /// What Nomad says of a login that the relay makes for it.
    pub nomads_meta: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// A task waits to start.
    First,
    Renewal,
}

pub struct LoggedIn {
    pub token: Token,
    /// Consul's JSON, as it came.
    pub reply: Secret,
}

#[derive(Debug, thiserror::Error)]
#[error("{fault}")]
pub struct LoginError {
    pub fault: Fault,
    /// Consul's own words, if it answered.
    pub refusal: Option<Refusal>,
}

impl From<Fault> for LoginError {
    fn from(fault: Fault) -> Self {
        Self { fault, refusal: None }
    }
}

impl<'a> Login<'a> {
    pub fn new(jwt: &'a Secret, auth_method: Option<&'a str>, owner: &'a Owner) -> Self {
        Self {
            jwt,
            auth_method,
            scope: Scope::default(),
            owner,
            urgency: Urgency::First,
            nomads_meta: BTreeMap::new(),
        }
    }

    /// Consul keeps it in the token's description, where `sweep` reads it.
    pub(super) fn meta(&self) -> BTreeMap<String, String> {
        let Owner { node_id, namespace, job, alloc_id, task } = self.owner.clone();
        let mark = if self.nomads_meta.is_empty() { "requested_by" } else { "kept_by" };
        let ours = [
            (mark, BINARY.to_owned()),
            ("node_id", node_id),
            ("namespace", namespace),
            ("job", job),
            ("alloc_id", alloc_id),
            ("task", task),
        ];
        let mut meta = self.nomads_meta.clone();
        meta.extend(ours.map(|(name, value)| (name.to_owned(), value)));
        meta
    }
}

/// What the login said of itself, from its token's description.
pub fn login_meta(description: &str) -> Option<BTreeMap<String, String>> {
    serde_json::from_str(description.strip_prefix("token created via login: ")?).ok()
}

impl Owner {
    /// `None` for any token that keeper did not log in for.
    pub fn from_description(description: &str) -> Option<Self> {
        let mut meta = login_meta(description)?;
        if !["requested_by", "kept_by"].iter().any(|mark| meta.get(*mark).is_some_and(|by| by == BINARY)) {
            return None;
        }
        Some(Self {
            node_id: meta.remove("node_id")?,
            namespace: meta.remove("namespace")?,
            job: meta.remove("job")?,
            alloc_id: meta.remove("alloc_id")?,
            task: meta.remove("task")?,
        })
    }
}
