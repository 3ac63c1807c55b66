//! Copies of host files that change while a task runs.
//!
//! A mounted file stays the same inode when the host renames another over it, which is how `resolv.conf`
//! and `hosts` are usually changed. So the task gets links to copies, and its supervisor keeps those fresh.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use crate::dir::{Dir, Ownership};
use crate::time::Moment;

/// Inside the task's root.
pub(super) const COPIES_DIR: &str = "/.host";
/// We poll, because a host allows few inotify instances and may have thousands of supervisors.
const INTERVAL: Duration = Duration::from_secs(2);

pub struct HostFiles {
    host_root: File,
    copies: Dir,
    sources: Vec<Source>,
    checked_at: Moment,
}

struct Source {
    path: PathBuf,
    /// The inode and its change time, when it was last copied.
    version: Option<(u64, i64, i64)>,
}

/// Where the task finds the copy of `source`.
pub(super) fn copy_path(source: &Path) -> PathBuf {
    Path::new(COPIES_DIR).join(source.file_name().unwrap_or_default())
}

impl HostFiles {
    pub(super) fn copy(host_root: File, copies: Dir, paths: &[PathBuf]) -> Result<Self> {
        let mut sources = Vec::new();
        for path in paths {
            let mut source = Source { path: path.clone(), version: None };
            source.copy(&host_root, &copies).with_context(|| format!("cannot copy {path:?}"))?;
            sources.push(source);
        }
        Ok(Self { host_root, copies, sources, checked_at: Moment::now() })
    }

    /// Does nothing until it is time. Returns how long it is until the next time.
    pub fn refresh(&mut self) -> Duration {
        let waited = Moment::now().since(self.checked_at);
        if waited < INTERVAL {
            return INTERVAL - waited;
        }
        for source in &mut self.sources {
            // While the host has no such file, the task keeps the last one.
            let _ = source.copy(&self.host_root, &self.copies);
        }
        self.checked_at = Moment::now();
        INTERVAL
    }
}

impl Source {
    fn copy(&mut self, host_root: &File, copies: &Dir) -> Result<()> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut file =
            File::from(openat2(host_root, &self.path, flags, Mode::empty(), ResolveFlags::IN_ROOT)?);
        let metadata = file.metadata()?;
        let version = Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()));
        if version != self.version {
            let mut content = Vec::new();
            (&mut file).take(metadata.len()).read_to_end(&mut content)?;
            copies.put(self.path.file_name().unwrap_or_default(), &content, Ownership::of(&metadata))?;
            self.version = version;
        }
        Ok(())
    }
}
