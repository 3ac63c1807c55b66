//! Consul's HTTP API: the calls, what their replies mean, and the connection budget.

mod agent;
mod refusal;
mod services;
mod settings;
mod watch;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use agent::{Agent, Consistency, Urgency};
pub use services::{Check, Service};
pub use settings::{Settings, complete};
pub use watch::{Health, Watcher};

use crate::fault::{Cause, Fault};
use crate::secret::Secret;

/// A token from a login.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Token {
    pub accessor: String,
    pub secret: Secret,
    /// From Consul's own two timestamps, so that no clock of ours enters into it.
    pub lifetime: Option<Duration>,
    pub home: Home,
    pub scope: Scope,
}

/// The datacenter that made a token. Only it can log the token out or say that it is dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Home {
    Local,
    Primary,
}

/// Consul Enterprise's tenancy, as query parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub ns: Option<String>,
    pub partition: Option<String>,
}

/// What a login says about itself. Consul keeps it in the token's description, where `sweep` reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub node_id: String,
    pub namespace: String,
    pub job: String,
    pub alloc_id: String,
    pub task: String,
}

#[derive(Serialize, Deserialize)]
struct Meta {
    requested_by: Requester,
    #[serde(flatten)]
    owner: Owner,
}

#[derive(Serialize, Deserialize)]
enum Requester {
    #[serde(rename = "nomad-driver-keeper")]
    Keeper,
}

impl Owner {
    /// `None` for any token that keeper did not log in for.
    pub fn from_description(description: &str) -> Option<Self> {
        let meta: Meta = serde_json::from_str(description.strip_prefix("token created via login: ")?).ok()?;
        Some(meta.owner)
    }
}

pub struct Login<'a> {
    pub jwt: &'a Secret,
    /// The task's choice, if it made one.
    pub auth_method: Option<&'a str>,
    pub owner: &'a Owner,
    pub urgency: Urgency,
}

/// The local datacenter, and the primary if one is configured.
pub struct Consul {
    local: Watcher,
    primary: Option<Watcher>,
    auth_method: String,
    primary_auth_method: Option<String>,
}

impl Consul {
    pub fn new(settings: Settings) -> Self {
        let Settings { local, primary, auth_method, primary_auth_method, basic_auth, scope } = settings;
        let watcher =
            |home, address| Watcher::new(Agent::new(address, home, basic_auth.clone(), scope.clone()));
        Self {
            local: watcher(Home::Local, local),
            primary: primary.map(|address| watcher(Home::Primary, address)),
            auth_method,
            primary_auth_method,
        }
    }

    pub fn local(&self) -> &Watcher {
        &self.local
    }

    pub fn watchers(&self) -> impl Iterator<Item = &Watcher> {
        [&self.local].into_iter().chain(&self.primary)
    }

    pub fn home(&self, home: Home) -> Result<&Watcher, Fault> {
        match home {
            Home::Local => Ok(&self.local),
            Home::Primary => self.primary.as_ref().ok_or_else(|| {
                Cause::Replication
                    .because("this token came from the primary datacenter; put the `primary` option back")
            }),
        }
    }

    pub fn auth_method(&self) -> &str {
        &self.auth_method
    }

    /// Logs in here or, if this datacenter cannot do logins, at the primary.
    pub async fn login(&self, login: Login<'_>) -> Result<Token, Fault> {
        let method = login.auth_method.unwrap_or(&self.auth_method);
        let local = &self.local().agent;
        match (local.login(method, &login).await, &self.primary) {
            (Err(fault), Some(primary)) if fault.cause == Cause::Replication => {
                primary.agent.login(self.primary_auth_method.as_deref().unwrap_or(method), &login).await
            }
            (Err(fault), None) if fault.cause == Cause::Replication => {
                let primary = local.replication().await.ok().map(|status| status.source_datacenter);
                Err(refusal::no_replication(primary.as_deref()))
            }
            (result, _) => result,
        }
    }

    /// Whether the token works here yet. Agents resolve tokens with stale reads, so this asks as they do.
    pub async fn confirm(&self, token: &Token) -> Result<bool, Fault> {
        self.local().agent.knows(token, Consistency::Stale).await
    }

    /// The final word on a token.
    pub async fn is_alive(&self, token: &Token) -> Result<bool, Fault> {
        self.home(token.home)?.agent.knows(token, Consistency::Consistent).await
    }

    pub async fn logout(&self, token: &Token) -> Result<(), Fault> {
        self.home(token.home)?.agent.logout(token).await
    }
}
