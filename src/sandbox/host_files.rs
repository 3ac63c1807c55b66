//! Copies of host files that change while a task runs.
//!
//! A mounted file stays the same inode when the host renames another over it, which is how `resolv.conf`
//! and `hosts` are usually changed. So the task gets links to copies, which its supervisor makes again
//! when the daemon has seen a change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::dns::{RESOLV_CONF, UPSTREAM_RESOLV_CONF};
use crate::dir::{Dir, Ownership};
use crate::stamp::Stamp;

/// Inside the task's root.
pub(super) const COPIES_DIR: &str = "/.host";
pub(super) const HOSTS: &str = "/etc/hosts";

/// Of each file that a task may have a copy of.
pub fn host_file_stamps() -> [Option<Stamp>; 3] {
    [RESOLV_CONF, UPSTREAM_RESOLV_CONF, HOSTS].map(Stamp::at)
}

pub struct HostFiles {
    host_root: File,
    copies: Dir,
    sources: Vec<Source>,
}

struct Source {
    path: PathBuf,
    /// When it was last copied.
    stamp: Option<Stamp>,
}

/// Where the task finds the copy of `source`.
pub(super) fn copy_path(source: &Path) -> PathBuf {
    Path::new(COPIES_DIR).join(source.file_name().unwrap_or_default())
}

impl HostFiles {
    pub(super) fn copy(host_root: File, copies: Dir, paths: &[PathBuf]) -> Result<Self> {
        let mut sources = Vec::new();
        for path in paths {
            let mut source = Source { path: path.clone(), stamp: None };
            source.copy(&host_root, &copies).with_context(|| format!("cannot copy {path:?}"))?;
            sources.push(source);
        }
        Ok(Self { host_root, copies, sources })
    }

    pub(super) fn refresh(&mut self) {
        for source in &mut self.sources {
            // While the host has no such file, the task keeps the last one.
            let _ = source.copy(&self.host_root, &self.copies);
        }
    }
}

impl Source {
    fn copy(&mut self, host_root: &File, copies: &Dir) -> Result<()> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file =
            File::from(openat2(host_root, &self.path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
        let metadata = file.metadata()?;
        let stamp = Some(Stamp::of(&metadata));
        if stamp != self.stamp {
            let mut content = Vec::new();
            (&mut file).take(metadata.len()).read_to_end(&mut content)?;
            copies.put(self.path.file_name().unwrap_or_default(), &content, Ownership::of(&metadata))?;
            self.stamp = stamp;
        }
        Ok(())
    }
}
