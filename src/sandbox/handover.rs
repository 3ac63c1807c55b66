//! Giving a task the files that were put in its directories for it.
//!
//! Nomad writes templates and artifacts as root, and a sticky disk brings files of an earlier user. Nomad
//! keeps a template's owner when it renders it again, so once at each start is enough. Volumes are not
//! touched: they are mounted only inside the sandbox.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Gid, Uid, chownat};

use super::user::{NOBODY, User, is_dynamic_id};
use crate::config::PluginOptions;
use crate::dir::Dir;
use crate::sys::path_of;

/// How far we search directories that need no change themselves. They may hold any amount of the task's data.
const MOST_ENTRIES: usize = 10_000;
/// Each level holds descriptors open.
const MOST_LEVELS: usize = 64;
/// These are Nomad's or the link guard's.
const NOT_THE_TASKS: [&str; 5] = ["alloc", "dev", "private", "proc", "secrets/.nomad-mount"];

/// `ids_in_use` are those of siblings that may be running, and so must keep their files.
pub fn hand_over(task_dir: &Path, user: &User, ids_in_use: &[u32], grants: &PluginOptions) -> Result<()> {
    if !rustix::process::geteuid().is_root() {
        return Ok(());
    }
    // A job that names its user may have chosen the owners of its files too, so only root's change.
    let is_former_user = |id| user.is_dynamic && (id == NOBODY || is_dynamic_id(id, grants));
    Walk::new(task_dir, user, &|id| id == 0 || is_former_user(id))?.run()?;
    if !user.is_dynamic {
        return Ok(());
    }
    // In the shared directory, a file of root or of `nobody` may be a sibling's.
    let is_unused = |id| is_dynamic_id(id, grants) && !ids_in_use.contains(&id);
    Walk::new(&task_dir.with_file_name("alloc"), user, &is_unused)?.run()
}

struct Walk<'a> {
    top: Dir,
    user: &'a User,
    gives_way: &'a dyn Fn(u32) -> bool,
    /// Directories that keep their owner. The shallow ones are searched first.
    unsearched: VecDeque<PathBuf>,
}

impl<'a> Walk<'a> {
    fn new(top: &Path, user: &'a User, gives_way: &'a dyn Fn(u32) -> bool) -> Result<Self> {
        Ok(Self { top: Dir::open(top)?, user, gives_way, unsearched: [PathBuf::new()].into() })
    }

    fn run(mut self) -> Result<()> {
        let mut entries_left = MOST_ENTRIES;
        while let Some(path) = self.unsearched.pop_front() {
            // A sibling may remove it at any time.
            let Ok(dir) = self.top.enter(&path) else { continue };
            for name in dir.entries() {
                if entries_left == 0 {
                    return Ok(());
                }
                entries_left -= 1;
                if let Ok(entry) = dir.find(&name) {
                    self.visit(&entry, path.join(name))?;
                }
            }
        }
        Ok(())
    }

    fn visit(&mut self, entry: &File, path: PathBuf) -> Result<()> {
        let level = path.components().count();
        if level > MOST_LEVELS || NOT_THE_TASKS.iter().any(|name| path == Path::new(name)) {
            return Ok(());
        }
        let metadata = entry.metadata()?;
        // Nomad gives these back to `nobody` at each start of the agent, and keeps them open to all.
        let is_nomads = level == 1 && metadata.uid() == NOBODY && metadata.mode() & 0o777 == 0o777;
        if is_nomads || metadata.uid() == self.user.uid || !(self.gives_way)(metadata.uid()) {
            if metadata.is_dir() {
                self.unsearched.push_back(path);
            }
            return Ok(());
        }
        if metadata.is_dir() {
            // The content first, so that a walk that is cut short is taken up again at the next start.
            let dir = Dir::open(&path_of(entry))?;
            for name in dir.entries() {
                if let Ok(inner) = dir.find(&name) {
                    self.visit(&inner, path.join(name))?;
                }
            }
        } else if metadata.uid() == 0 && metadata.nlink() > 1 {
            // Its other name could be a file of the host's.
            return Ok(());
        }
        // A group that the job chose stays. The kernel drops a set-uid bit with the old owner.
        let gid = if metadata.gid() == metadata.uid() { self.user.gid } else { metadata.gid() };
        let flags = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW;
        chownat(entry, "", Some(Uid::from_raw(self.user.uid)), Some(Gid::from_raw(gid)), flags).with_context(
            || {
                format!(
                    "cannot give {path:?} to the task; keep Nomad's data_dir where root may change owners"
                )
            },
        )
    }
}
