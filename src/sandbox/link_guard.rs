//! Keeping a task from steering Nomad with a link.
//!
//! Nomad works as root on names inside a task's directories, and follows links when it does:
//!
//! | Names | What Nomad does | Guard |
//! |---|---|---|
//! | In `alloc/logs` | Appends output | The task's mount is read-only |
//! | In `secrets` | Writes and chowns JWTs and tokens | The host's mount follows no link |
//! | `alloc/{data,logs,tmp}`, `local`, `tmp` | Makes them 0777 and `nobody`'s | Pinned |
//! | The task's `alloc`, `alloc/logs`, `dev`, `proc` | Unmounts them | Pinned |
//! | `secrets/.nomad-mount` | Mounts a new, unguarded `secrets` if it is gone | Pinned |
//!
//! A name is pinned by mounting on it, since the kernel removes or renames no mount point of the
//! caller's namespace.

use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{StatVfsMountFlags, readlinkat, statvfs, symlinkat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::mount_tree::{attach, copy_one, copy_private};
use crate::dir::{Dir, Ownership};
use crate::sys::path_of;

/// Makes the host's mount of `secrets` follow no link. The caller is in Nomad's mount namespace.
pub(super) fn guard_secrets(task_dir: &Dir) -> Result<()> {
    let secrets = task_dir.enter("secrets")?;
    match remount(&path_of(&secrets), MountFlags::NOSYMFOLLOW) {
        // After a reboot it may be a plain directory. Nomad unmounts ours as it would its own.
        Err(Errno::INVAL) => {
            mount_bind(path_of(&secrets), path_of(&secrets))?;
            let mounted = task_dir.enter("secrets")?;
            Ok(remount(&path_of(&mounted), MountFlags::NOSYMFOLLOW)?)
        }
        remounted => Ok(remounted?),
    }
}

/// Lets the task's copy of a guarded mount follow links again.
pub(super) fn follow_links_in(mount: &Path) -> Result<()> {
    Ok(remount(mount, MountFlags::empty())?)
}

/// A remount replaces all flags, so this carries over those that restrict.
fn remount(mount: &Path, mut flags: MountFlags) -> rustix::io::Result<()> {
    let present = statvfs(mount)?.f_flag;
    flags.set(MountFlags::RDONLY, present.contains(StatVfsMountFlags::RDONLY));
    flags.set(MountFlags::NOSUID, present.contains(StatVfsMountFlags::NOSUID));
    flags.set(MountFlags::NODEV, present.contains(StatVfsMountFlags::NODEV));
    flags.set(MountFlags::NOEXEC, present.contains(StatVfsMountFlags::NOEXEC));
    mount_remount(mount, flags | MountFlags::BIND, "")
}

/// A second copy of a directory, and the names to pin in it. The task's copy is mounted over this one,
/// so the task crosses no mount at a pinned name, and can still rename from `alloc/tmp` to `alloc/data`.
pub(super) struct Pins {
    tree: OwnedFd,
    names: Vec<&'static str>,
}

impl Pins {
    /// `logs` needs none, as its read-only mount pins it.
    pub fn for_alloc_dir(dir: &Dir) -> Result<Self> {
        let names = vec!["data", "tmp"];
        for name in &names {
            reserve(dir, name)?;
        }
        Ok(Self { tree: copy_private(dir)?, names })
    }

    /// `secrets` and `private` need none, as they are mount points already.
    pub fn for_task_dir(dir: &Dir) -> Result<Self> {
        let mut names = vec!["local", "tmp", "dev", "proc"];
        for name in &names {
            reserve(dir, name)?;
        }
        // As under Nomad's own drivers, `alloc/` can be named from the task's directory.
        remove_link(dir, "alloc");
        let _ = symlinkat("../alloc", dir, "alloc");
        names.push("alloc");
        // A template or an artifact may have made it a directory first.
        if let Ok(alloc) = dir.enter("alloc") {
            reserve(&alloc, "logs")?;
            names.push("alloc/logs");
        }
        if dir.has("secrets/.nomad-mount") {
            names.push("secrets/.nomad-mount");
        }
        Ok(Self { tree: copy_private(dir)?, names })
    }

    /// `target` is where the task's copy goes next.
    pub fn mount(self, root: &Dir, target: &str) -> Result<()> {
        let target = Path::new(target).strip_prefix("/")?;
        attach(&self.tree, root.make(target, Ownership::public())?)?;
        for name in self.names {
            let entry = root.find(target.join(name))?;
            attach(&copy_one(&entry)?, &entry).with_context(|| format!("cannot pin {name:?}"))?;
        }
        Ok(())
    }
}

/// Only what exists can be pinned, so a missing name becomes an empty directory. So does a link.
fn reserve(dir: &Dir, name: &str) -> Result<()> {
    remove_link(dir, name);
    if !dir.has(name) {
        dir.make(name, Ownership::public())?;
    }
    Ok(())
}

fn remove_link(dir: &Dir, name: &str) {
    if readlinkat(dir, name, []).is_ok() {
        dir.remove(name);
    }
}
