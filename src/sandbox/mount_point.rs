//! Making a place in a task's root for a mount or a link.
//!
//! The host's system directories are read-only, and we must not add to them. Where a name is needed in
//! one, a tmpfs goes over it, and everything that it held is mounted into that.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{OFlags, StatVfsMountFlags, fstat, fstatvfs, readlinkat, symlinkat};

use super::mount_tree::{INERT, attach, copy_all, fresh, is_dir};
use super::view::View;
use crate::dir::{Dir, Ownership, is_missing};

/// The way to a target may lead through directories that a task can write, so it goes by descriptor.
pub(super) struct MountPoints<'a> {
    root: &'a Dir,
    view: &'a View,
    /// The system directories that we have put a tmpfs over. They are writable until the root is complete.
    pub covers: Vec<PathBuf>,
}

impl<'a> MountPoints<'a> {
    pub fn new(root: &'a Dir, view: &'a View) -> Self {
        Self { root, view, covers: Vec::new() }
    }

    pub fn mount(&mut self, tree: &OwnedFd, target: &Path) -> Result<()> {
        let needs_room = self.view.is_in_system_dir(target) && !self.root.has(target.strip_prefix("/")?);
        let (parent, name) = self.parent_of(target, needs_room)?;
        if is_dir(tree)? {
            return attach(tree, parent.make(name, Ownership::public())?);
        }
        attach(tree, file_in(&parent, name)?)
    }

    pub fn link(&mut self, path: &Path, target: &Path) -> Result<()> {
        let (parent, name) = self.parent_of(path, self.view.is_in_system_dir(path))?;
        Ok(symlinkat(target, parent, name)?)
    }

    /// Makes what is missing above `path`. `needs_room` is for a new name in a system directory.
    fn parent_of<'p>(&mut self, path: &'p Path, needs_room: bool) -> Result<(Dir, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).context("it names no file")?;
        let parent = parent.strip_prefix("/")?;
        if needs_room {
            let deepest = parent.ancestors().find(|dir| self.root.has(dir)).unwrap_or(Path::new(""));
            let dir = self.root.enter(deepest)?;
            if fstatvfs(&dir)?.f_flag.contains(StatVfsMountFlags::RDONLY) {
                self.cover(&dir, deepest)?;
            }
        }
        Ok((self.root.make(parent, Ownership::public())?, name))
    }

    fn cover(&mut self, original: &Dir, path: &Path) -> Result<()> {
        let stat = fstat(original)?;
        let mode = format!("{:o}", stat.st_mode & 0o777);
        let (uid, gid) = (stat.st_uid.to_string(), stat.st_gid.to_string());
        let tmpfs = fresh("tmpfs", &[("mode", &mode), ("uid", &uid), ("gid", &gid)], INERT)?;
        let names: Vec<_> = original.entries().collect();
        attach(&tmpfs, original)?;
        self.covers.push(path.into());

        let cover = self.root.enter(path)?;
        for name in names {
            let inside = PathBuf::from_iter([Path::new("/"), path, name.as_ref()]);
            if self.view.links.iter().any(|(link, _)| *link == inside) {
                continue;
            }
            if let Ok(target) = readlinkat(original, &name, []) {
                symlinkat(target, &cover, &name)?;
                continue;
            }
            let tree = match original.open_entry(&name, OFlags::PATH) {
                Err(error) if is_missing(&error) => continue,
                entry => copy_all(entry?)?,
            };
            if is_dir(&tree)? {
                attach(&tree, cover.make(&name, Ownership::public())?)?;
            } else {
                attach(&tree, file_in(&cover, &name)?)?;
            }
        }
        Ok(())
    }
}

fn file_in(dir: &Dir, name: &OsStr) -> Result<std::fs::File> {
    match dir.open_entry(name, OFlags::PATH) {
        Err(error) if is_missing(&error) => dir.open_entry(name, OFlags::CREATE | OFlags::EXCL),
        present => present,
    }
}
