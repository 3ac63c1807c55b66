//! The records of format 2, which this release writes. They are plain data: the rules for changing them
//! are in `credential` and `delivery`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::common::{Change, Owner, ProcessRecord, Readers, Reason, Scope, TaskDir, Token};
use crate::secret::Secret;
use crate::time::Moment;

/// `tasks/<id>/task.json`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskRecord {
    pub boot: String,
    pub owner: Arc<Owner>,
    pub dir: TaskDir,
    pub kind: RunKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    Process(ProcessRecord),
    /// With the names of the tasks that it serves.
    Companion {
        served: Vec<String>,
    },
}

/// `tokens/<id>.json`. It is enough to keep a task's token, and to clean up, with no help from Nomad.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub boot: String,
    pub spec: Arc<TokenSpec>,
    pub delivery: DeliveryState,
    /// The end of the grace period that follows a companion's stop.
    pub close_at: Option<Moment>,
    /// Deregistering may take a login after Nomad has removed the task's `secrets/`.
    pub spare_jwt: Option<Secret>,
}

/// What the job asked for. It never changes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenSpec {
    pub owner: Arc<Owner>,
    pub dir: TaskDir,
    /// The names that the task's `identity` block may have, the preferred one first.
    pub identity: Arc<[String]>,
    pub auth_method: Option<String>,
    pub files: FilesSpec,
    pub splay: Duration,
    pub logout_delay: Duration,
    pub task: TaskKind,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<EndpointSpec>,
    /// A batch that names no `change_mode` is not restarted when its token expires.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub outlasts_expiry: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EndpointSpec {
    /// The task has this in the place of a token.
    pub key: Secret,
    pub listen: Listen,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Listen {
    /// In the task's `secrets/`. `id` tells it from that of the task's last run.
    Socket { id: String },
    /// `network` is the group's network namespace, if it has one.
    Tcp { address: SocketAddr, network: Option<PathBuf> },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FilesSpec {
    pub readers: Readers,
    /// There are `file` blocks, in `files/<id>.json`.
    pub has_extra: bool,
    /// Also `secrets/si_token`.
    pub connect: bool,
    /// Also the token in Envoy's bootstrap file.
    pub proxy: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    Process {
        /// The name of its directory in `tasks/`.
        run: String,
        change: Change,
        /// The names of the variables that hold the token.
        variables: Vec<String>,
    },
    /// Nomad gives the notice, when the task's template renders anew.
    Served { companion: String },
}

/// `logins/<id>.json`: an identity that Nomad logged in for through the relay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginRecord {
    pub boot: String,
    pub spec: Arc<LoginSpec>,
    pub state: LoginState,
    pub tokens: TokenState,
    pub services: ServicesState,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginSpec {
    /// For a service, its `task` is `service:NAME`.
    pub owner: Arc<Owner>,
    /// The JWT's `sub`.
    pub subject: String,
    pub auth_method: String,
    pub scope: Scope,
    pub is_task: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginState {
    /// One for each of Nomad's logins, the oldest first.
    pub aliases: Vec<Arc<Alias>>,
    /// The serial of the token that was last fetched from `_keeper/token`, if any was.
    pub fetched_serial: Option<u32>,
    /// The day of the last request, counted from the epoch. Unlike a moment, it outlasts a reboot.
    pub used_on: i64,
}

/// A token that Nomad got from a login. At the relay it stands for the live token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alias {
    pub secret: Secret,
    pub accessor: String,
    pub jwt: Secret,
    /// In seconds since the epoch.
    pub jwt_expires_at: i64,
    /// Consul's reply to the login.
    pub reply: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeliveryState {
    pub tokens: TokenState,
    pub notice: NoticeState,
    pub services: ServicesState,
}

/// Every token that a credential holds is in one of `candidate`, `current` and `retiring`, or in `pinned`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TokenState {
    /// Who needs a token. When none is left, all tokens are logged out.
    pub consumers: BTreeSet<Consumer>,
    /// Logged in, and not yet confirmed.
    pub candidate: Option<IssuedToken>,
    pub current: Option<IssuedToken>,
    /// Why `current` must go before its time.
    pub replace_reason: Option<Reason>,
    pub retiring: Vec<RetiringToken>,
    /// Tokens that Nomad holds too, and that only the close ends. `current` may be one of them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub pinned: Vec<IssuedToken>,
    pub rotations: u32,
    pub last_change: Option<(Moment, Reason)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Consumer {
    Files,
    Notice,
    Services,
    /// Those who reach the credential through the relay.
    Aliases,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IssuedToken {
    pub token: Token,
    /// 0 for a credential's first token, and one more for each replacement.
    pub serial: u32,
    /// When the login was sent, which is no later than when Consul made the token.
    pub issued_at: Moment,
    pub renew_at: Option<Moment>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RetiringToken {
    pub issued: IssuedToken,
    /// The consumers that have yet to acknowledge a later token.
    pub used_by: BTreeSet<Consumer>,
    /// It is not logged out before this, even when nobody uses it.
    pub keep_until: Moment,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NoticeState {
    /// The serial of the token that the task started with, or last heard of.
    pub known_serial: u32,
    /// The task heard of it while some file could not be written, so it is told again when all are.
    pub was_incomplete: bool,
    /// The end of the splay, while a notice is pending.
    pub due_at: Option<Moment>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServicesState {
    pub entries: Vec<ServiceEntry>,
    /// The consumer detaches when the last entry has gone.
    pub is_closing: bool,
    /// The job's services while the process is restarted for a new token. They are wanted again after that.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withdrawn: Vec<Arc<Registration>>,
    /// The task may register services of its own, until its process has ended.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_endpoint: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServiceEntry {
    pub registration: Arc<Registration>,
    pub phase: ServicePhase,
    /// The serial of the token that the Consul agent keeps it with, if that is certain.
    pub registered_with: Option<u32>,
}

/// The requests that register one service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Registration {
    pub id: String,
    pub name: String,
    /// That of the request. A service of our `consul` block has none, and goes with the token's.
    pub scope: Option<Scope>,
    pub body: Json,
    /// The length of `body` as it was sent to us, which counts against a limit.
    pub size: usize,
    /// Checks that were registered by requests of their own, by id, each with its length.
    pub checks: BTreeMap<String, (Json, usize)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ServicePhase {
    /// The task has not started, so Consul has never heard of it.
    Pending,
    Wanted,
    Unwanted,
    /// The agent has dropped it. The catalog follows only if its token was alive, which is yet to be checked.
    Deregistered,
}

impl TokenSpec {
    /// What the task's files and variables hold while it has this token.
    pub fn shown<'a>(&'a self, token: &'a Token) -> &'a Secret {
        self.endpoint.as_ref().map_or(&token.secret, |endpoint| &endpoint.key)
    }
}

impl Registration {
    /// Whether it comes from a `service` block of ours, and not from a request.
    pub fn is_from_job(&self) -> bool {
        self.scope.is_none()
    }

    /// For a body that keeper made, which has an id and a name.
    pub fn of(body: Json) -> Self {
        let text = |field: &str| body[field].as_str().unwrap_or_default().to_owned();
        Self { id: text("ID"), name: text("Name"), scope: None, size: 0, checks: BTreeMap::new(), body }
    }
}
