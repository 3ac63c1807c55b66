//! What a job and Nomad ask of the sandbox, before any of it is checked.

use std::path::{Path, PathBuf};

use super::cgroup::Cgroup;
use super::dns::Dns;
use super::user::User;
use super::volume::Volume;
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
