//! Mounts that are held by descriptor: made or copied in one place, and attached in another.

use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result};
use rustix::fs::FileType;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attributes, MountPropagationFlags, MoveMountFlags,
    OpenTreeFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen, move_mount, open_tree,
};

use crate::config::Access;
use crate::sys;

const CLONE: OpenTreeFlags = OpenTreeFlags::OPEN_TREE_CLONE
    .union(OpenTreeFlags::OPEN_TREE_CLOEXEC)
    .union(OpenTreeFlags::AT_EMPTY_PATH);

pub(super) const INERT: Attributes = Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_NODEV);

/// A detached copy of the mounts at and below `source`. Nothing that we mount on it reaches the host.
pub(super) fn copy(source: impl AsFd, access: Access) -> Result<OwnedFd> {
    let tree = open_tree(source, "", CLONE | OpenTreeFlags::AT_RECURSIVE)?;
    let mut attributes = Attributes::MOUNT_ATTR_NOSUID;
    attributes.set(Attributes::MOUNT_ATTR_RDONLY, !access.write && !access.create);
    // Each mount on the host takes time for every copy that follows it, and a file has no need to.
    let propagation =
        if is_dir(&tree)? { MountPropagationFlags::DOWNSTREAM } else { MountPropagationFlags::PRIVATE };
    sys::restrict_mounts(tree.as_fd(), attributes, propagation)?;
    Ok(tree)
}

/// Keeps later mounts on the host out of a copy.
pub(super) fn make_private(tree: &OwnedFd) -> Result<()> {
    Ok(sys::restrict_mounts(tree.as_fd(), Attributes::empty(), MountPropagationFlags::PRIVATE)?)
}

/// Like [`copy`], but read-only, and later mounts on the host do not reach it.
pub(super) fn copy_private(source: impl AsFd) -> Result<OwnedFd> {
    let tree = open_tree(source, "", CLONE | OpenTreeFlags::AT_RECURSIVE)?;
    let attributes = Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_RDONLY;
    sys::restrict_mounts(tree.as_fd(), attributes, MountPropagationFlags::PRIVATE)?;
    Ok(tree)
}

/// A detached copy of the mounts at and below `source`, each as writable as it is.
pub(super) fn copy_all(source: impl AsFd) -> Result<OwnedFd> {
    Ok(open_tree(source, "", CLONE | OpenTreeFlags::AT_RECURSIVE)?)
}

/// A detached copy of `source` as it is, without the mounts below it.
pub(super) fn copy_one(source: impl AsFd) -> Result<OwnedFd> {
    Ok(open_tree(source, "", CLONE)?)
}

pub(super) fn is_dir(tree: &OwnedFd) -> Result<bool> {
    Ok(FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir())
}

pub(super) fn fresh(kind: &str, options: &[(&str, &str)], attributes: Attributes) -> Result<OwnedFd> {
    let make = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        for (key, value) in options {
            fsconfig_set_string(&context, *key, *value)?;
        }
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    make().with_context(|| format!("cannot mount {kind}"))
}

pub(super) fn attach(tree: &OwnedFd, point: impl AsFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", point, "", flags)?)
}
