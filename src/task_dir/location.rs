//! A task's directory on the host, and the file system under its `secrets/`.

use std::path::PathBuf;

use anyhow::Result;
use rustix::mount::{MountFlags, mount};

use crate::dir::{Dir, Ownership};
use crate::state::TaskDir;
use crate::sys::path_of;

/// In `secrets/`.
pub const ENDPOINT_SOCKET: &str = "consul.sock";
/// We are not told the job's `resources.secrets`, so this is above any usual one. Only what is written takes memory.
const SECRETS_SIZE: &str = "64m";
/// Nomad takes `secrets/` for mounted if it has this file.
const MOUNT_MARKER: &str = ".nomad-mount";

impl TaskDir {
    pub fn path(&self) -> PathBuf {
        self.alloc_dir.join(&self.task)
    }

    /// Opened for each use, so that we never keep Nomad from unmounting `secrets/`.
    pub fn open(&self) -> Result<Dir> {
        Dir::open(&self.alloc_dir)?.enter(&self.task)
    }

    pub fn has(&self, path: &str) -> bool {
        self.open().is_ok_and(|dir| dir.has(path))
    }

    pub fn has_secrets_on_disk(&self) -> Result<bool> {
        Ok(rustix::fs::fstatfs(self.open()?.enter("secrets")?)?.f_type != libc::TMPFS_MAGIC)
    }

    /// Nomad before 2.0.5 does not mount `secrets/` again after a reboot, so the next token would land on
    /// disk. Once Nomad has put files and a socket there, it is too late, as a mount would hide them.
    pub fn remount_secrets(&self) -> Result<()> {
        let secrets = self.open()?.enter("secrets")?;
        let is_empty = secrets.names()?.all(|name| name == "." || name == "..");
        if !is_empty || !self.has_secrets_on_disk()? {
            return Ok(());
        }
        let Ownership { uid, gid, mode } = Ownership::of(&std::fs::metadata(path_of(&secrets))?);
        let options =
            std::ffi::CString::new(format!("size={SECRETS_SIZE},uid={uid},gid={gid},mode={mode:o}"))?;
        let flags = MountFlags::NOEXEC | MountFlags::NOSUID | MountFlags::NODEV;
        mount("tmpfs", path_of(&secrets), "tmpfs", flags, options.as_c_str())?;
        self.open()?.enter("secrets")?.put(MOUNT_MARKER, b"", Ownership::public())
    }
}
