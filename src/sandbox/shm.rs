//! A task's directories in memory: `/dev/shm` and `/run`.

use std::fs;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};

use crate::sys::path_of;

/// A mount of the task's tmpfs that has no mounts below it, so that no volume can be reached from it.
pub(super) struct ShmDir(pub OwnedFd);

impl ShmDir {
    /// Landlock keeps the supervisor from mounting a new one, so it removes the files.
    pub fn clear(&self) -> Result<()> {
        for entry in fs::read_dir(path_of(&self.0))? {
            let entry = entry?;
            let path = entry.path();
            let removed =
                if entry.file_type()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            match removed {
                // A volume is mounted there.
                Err(error) if error.kind() == ErrorKind::ResourceBusy => {}
                removed => removed.context("cannot empty /dev/shm or /run")?,
            }
        }
        Ok(())
    }
}
