//! A host path that Nomad wants in the task: a volume or a device.

use std::path::PathBuf;

#[derive(Clone, Debug)]
pub struct Volume {
    pub host_path: PathBuf,
    pub task_path: PathBuf,
    pub is_writable: bool,
    /// What the host mounts inside it later appears in the task too.
    pub follows_host_mounts: bool,
}
