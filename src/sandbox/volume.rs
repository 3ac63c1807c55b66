//! A host path that Nomad wants in the task: a volume or a device.

use std::path::PathBuf;

use anyhow::{Result, ensure};

#[derive(Clone, Debug)]
pub struct Volume {
    pub host_path: PathBuf,
    pub task_path: PathBuf,
    pub is_writable: bool,
    /// What the host mounts inside it later appears in the task too.
    pub follows_host_mounts: bool,
}

impl Volume {
    /// Refuses the settings of a `volume_mount` that the sandbox cannot honour.
    pub fn check_mount(path: &str, selinux_label: &str, propagation_mode: &str) -> Result<()> {
        ensure!(
            selinux_label.is_empty(),
            "keeper does not relabel the volume at {path:?}: remove selinux_label, and label the volume on the host"
        );
        ensure!(
            ["", "private", "host-to-task"].contains(&propagation_mode),
            "a sandboxed task cannot mount anything in the volume at {path:?}: set propagation_mode = \"host-to-task\""
        );
        Ok(())
    }
}
