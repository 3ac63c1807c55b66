//! A task as Nomad describes it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use crate::config::TaskOptions;
use crate::sandbox::{Dns, Limits, Volume};
use crate::state::Owner;
use crate::supervisor::Variables;
use crate::task_dir::TaskDir;

pub struct Spec {
    /// New for each start: `<allocation>/<task>/<random>`.
    pub id: String,
    pub owner: Arc<Owner>,
    pub group: String,
    pub dir: TaskDir,
    pub options: TaskOptions,
    pub env: Variables,
    pub user: String,
    pub has_logs: bool,
    pub limits: Limits,
    pub cpuset_cgroup: PathBuf,
    pub network: Option<PathBuf>,
    pub dns: Option<Dns>,
    pub has_low_port: bool,
    pub volumes: Vec<Volume>,
    /// By label.
    pub ports: BTreeMap<String, Port>,
}

pub struct Port {
    pub address: String,
    pub number: u16,
}

/// A file name for one run of a task. The task's name is left out, as it can be any text.
pub fn run_key(id: &str) -> String {
    let alloc = id.split('/').next().unwrap_or_default();
    let run = id.rsplit('/').next().unwrap_or_default();
    format!("{alloc}-{run}").replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "")
}
