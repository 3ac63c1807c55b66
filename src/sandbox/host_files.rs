//! Copies of host files that change while a task runs.
//!
//! A mounted file stays the same inode when the host renames another over it, which is how `resolv.conf`
//! and `hosts` are usually changed. So the task gets links to copies, which its supervisor makes again
//! when the daemon has seen a change.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use super::dns::{RESOLV_CONF, UPSTREAM_RESOLV_CONF};
use crate::dir::{Dir, Ownership};
use crate::stamp::Stamp;
use crate::time::Moment;

/// Inside the task's root.
pub(super) const COPIES_DIR: &str = "/.host";
pub(super) const HOSTS: &str = "/etc/hosts";
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// Of each file that a task may have a copy of.
pub fn host_file_stamps() -> [Option<Stamp>; 3] {
    [RESOLV_CONF, UPSTREAM_RESOLV_CONF, HOSTS].map(Stamp::at)
}

pub struct HostFiles {
    host_root: File,
    copies: Dir,
    sources: Vec<Source>,
    /// Set while a copy is out of date. The daemon tells of each change only once.
    retry_at: Option<Moment>,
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
        Ok(Self { host_root, copies, sources, retry_at: None })
    }

    /// Where a copy fails, as while the host has no such file, the task keeps the last one.
    pub fn refresh(&mut self, now: Moment) {
        self.retry_at = None;
        for source in &mut self.sources {
            if source.copy(&self.host_root, &self.copies).is_err() {
                self.retry_at = Some(now + RETRY_INTERVAL);
            }
        }
    }

    /// Repeats a refresh that failed, if that is due. Returns when to call it again.
    pub fn retry(&mut self, now: Moment) -> Option<Duration> {
        if self.retry_at? <= now {
            self.refresh(now);
        }
        Some(self.retry_at?.since(now))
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

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_copy_that_failed_is_tried_again_and_one_that_worked_sets_no_timer() {
        let [host, task] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        let [source, copy] = [&host, &task].map(|dir| dir.path().join("hosts"));
        fs::write(&source, "first").unwrap();
        let (root, copies) = (File::open(host.path()).unwrap(), Dir::open(task.path()).unwrap());
        let mut files = HostFiles::copy(root, copies, &["/hosts".into()]).unwrap();
        let at = |second| Moment::ZERO + Duration::from_secs(second);
        assert_eq!(files.retry(at(0)), None);

        fs::rename(&source, host.path().join("away")).unwrap();
        files.refresh(at(10));
        fs::write(&source, "second").unwrap();
        assert_eq!(files.retry(at(11)), Some(Duration::from_secs(1)));
        assert_eq!(fs::read_to_string(&copy).unwrap(), "first");

        assert_eq!(files.retry(at(12)), None);
        assert_eq!(fs::read_to_string(&copy).unwrap(), "second");
    }
}
