//! What a job and Nomad ask of the sandbox, before any of it is checked.

use std::path::{Path, PathBuf};

use super::cgroup::Cgroup;
use super::dns::Dns;
use super::user::User;
use crate::config::TaskOptions;

pub struct SandboxRequest<'a> {
    pub options: &'a TaskOptions,
    pub task_dir: &'a Path,
    pub user: User,
    pub cgroup: Option<Cgroup>,
    pub network: Option<PathBuf>,
    pub dns: Option<&'a Dns>,
    /// Nomad gave the group a port below 1024 to listen on.
    pub has_low_port: bool,
    pub volumes: &'a [Volume],
}

/// A host path that Nomad wants in the task: a volume or a device.
#[derive(Clone, Debug)]
pub struct Volume {
    pub host_path: PathBuf,
    pub task_path: PathBuf,
    pub is_writable: bool,
    /// What the host mounts inside it later appears in the task too.
    pub follows_host_mounts: bool,
}
