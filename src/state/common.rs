//! The parts of records that are the same in every format. Changing one changes the format.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::secret::Secret;

/// Whose token or task it is.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Owner {
    pub node_id: String,
    pub namespace: String,
    pub job: String,
    pub alloc_id: String,
    pub task: String,
}

/// Where a task's files are on the host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TaskDir {
    pub alloc_dir: PathBuf,
    pub task: String,
}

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

/// Consul Enterprise's tenancy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub ns: Option<String>,
    pub partition: Option<String>,
}

/// Why a token is replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Reason {
    Expiring,
    Expired,
    Revoked,
    Requested,
}

/// Who may read a task's token files.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readers {
    /// The user that we run the task as.
    User { uid: u32, gid: u32 },
    /// For a served task: those who can read its JWT, or fewer.
    OfJwt { uid: Option<u32>, gid: Option<u32>, mode: Option<u32> },
}

/// A job's `file` block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExtraFile {
    pub destination: PathBuf,
    pub data: String,
}

/// How a process hears of a new token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Notice(SupervisorNotice),
    Script(Script),
    Noop,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SupervisorNotice {
    /// The signal's name.
    Signal(String),
    Restart(StopRecord),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Script {
    pub command: String,
    pub args: Vec<String>,
    pub timeout: Duration,
}

/// `tasks/<id>/stop.json`, and how a restart stops the process.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StopRecord {
    pub signal: String,
    pub timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProcessRecord {
    /// The name of its record in `tokens/`.
    pub token_file: Option<String>,
    pub cgroup: Option<CgroupRecord>,
    pub deregister_delay: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CgroupRecord {
    V2(PathBuf),
    V1 { root: PathBuf, name: PathBuf, cpuset: PathBuf },
}
