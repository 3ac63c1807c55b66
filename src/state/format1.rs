//! The records of format 1. They are only read, and [`super::migrate`] converts them.

use std::time::Duration;

use serde::Deserialize;

use super::common::{Change, ExtraFile, Owner, ProcessRecord, Readers, Reason, TaskDir, Token};
use crate::secret::Secret;
use crate::time::Moment;

#[derive(Deserialize)]
pub struct TokenRecord {
    pub boot: String,
    #[serde(rename = "charter")]
    pub spec: TokenSpec,
    #[serde(rename = "ledger")]
    pub state: TokenState,
    pub spare_jwt: Option<Secret>,
}

#[derive(Deserialize)]
pub struct TokenSpec {
    pub owner: Owner,
    pub dir: TaskDir,
    pub identity: Vec<String>,
    pub auth_method: Option<String>,
    pub files: Files,
    /// In the shape that Consul's API takes.
    pub services: Vec<serde_json::Value>,
    pub policy: Policy,
    #[serde(rename = "recipient")]
    pub task: TaskKind,
}

#[derive(Deserialize)]
pub struct Files {
    pub readers: Readers,
    pub extra: Vec<ExtraFile>,
    pub connect: bool,
    pub proxy: bool,
}

#[derive(Deserialize)]
pub struct Policy {
    pub splay: Duration,
    pub logout_delay: Duration,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TaskKind {
    Process { run: String, change: Change, sets_variables: bool },
    Served { companion: String },
}

#[derive(Default, Deserialize)]
pub struct TokenState {
    pub stage: Stage,
    pub candidate: Option<IssuedToken>,
    pub current: Option<IssuedToken>,
    #[serde(rename = "condemned")]
    pub replace_reason: Option<Reason>,
    pub retiring: Vec<RetiringToken>,
    /// Set while the task has yet to hear of `current`.
    pub notice_at: Option<Moment>,
    /// Consul may hold the task's services.
    pub advertised: bool,
    pub close_at: Option<Moment>,
    pub rotations: u32,
    pub last_change: Option<(Moment, Reason)>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    #[default]
    Starting,
    Running,
    Stopping,
    Closed,
}

#[derive(Deserialize)]
pub struct IssuedToken {
    pub token: Token,
    pub issued: Moment,
    pub renew_at: Option<Moment>,
}

#[derive(Deserialize)]
pub struct RetiringToken {
    #[serde(rename = "held")]
    pub issued: IssuedToken,
    /// `None` while the task has yet to hear of the successor.
    pub logout_at: Option<Moment>,
}

#[derive(Deserialize)]
pub struct TaskRecord {
    pub boot: String,
    pub owner: Owner,
    pub dir: TaskDir,
    pub kind: RunKind,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunKind {
    Process(ProcessRecord),
    Companion { served: Vec<TokenSpec> },
}
