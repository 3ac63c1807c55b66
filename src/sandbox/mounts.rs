//! Building a task's root: an empty tmpfs with the paths of its [`View`] mounted into it.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags as Attributes, MountFlags, MountPropagationFlags,
    MoveMountFlags, OpenTreeFlags, UnmountFlags, fsconfig_create, fsconfig_set_string, fsmount, fsopen,
    mount_change, mount_remount, move_mount, open_tree, unmount,
};

use super::view::{Grant, TASK_DIR, View};
use crate::config::Access;
use crate::dir::{Dir, Ownership, is_missing};
use crate::sys::{self, path_of};

const LINKS: [(&str, &str); 7] = [
    ("/local", "task/local"),
    ("/secrets", "task/secrets"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// The caller has a mount namespace and a PID namespace of its own.
pub(super) fn enter_new_root(view: &View) -> Result<()> {
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;

    // The sources are taken before the new root is mounted, or it would turn up inside them.
    let (task_dir, alloc_dir) =
        (Dir::open(&view.task_dir)?, Dir::open(&view.task_dir.with_file_name("alloc"))?);
    let inert = Attributes::MOUNT_ATTR_NOSUID | Attributes::MOUNT_ATTR_NODEV;
    let mut trees = vec![
        (copy(&task_dir, Access::ALL)?, Path::new(TASK_DIR)),
        (copy(&alloc_dir, Access::ALL)?, Path::new("/alloc")),
        (copy(task_dir.make("tmp", Ownership::public())?, Access::ALL)?, Path::new("/tmp")),
        (fresh("proc", &[], inert | Attributes::MOUNT_ATTR_NOEXEC)?, Path::new("/proc")),
        (fresh("tmpfs", &[("mode", "1777")], inert)?, Path::new("/dev/shm")),
        (
            fresh("devpts", &[("ptmxmode", "0666"), ("mode", "0600")], Attributes::MOUNT_ATTR_NOSUID)?,
            Path::new("/dev/pts"),
        ),
    ];
    for Grant { source, target, access } in &view.grants {
        let opened = rustix::fs::open(source, OFlags::PATH | OFlags::CLOEXEC, rustix::fs::Mode::empty());
        trees.push((copy(opened?, *access).with_context(|| format!("cannot mount {source:?}"))?, target));
    }
    // Nomad keeps the task's Vault token in `private`, for its own use.
    let private = Path::new(TASK_DIR).join("private");
    for mask in view.masks.iter().chain([&private]) {
        trees.push((fresh("tmpfs", &[("mode", "0755")], inert | Attributes::MOUNT_ATTR_RDONLY)?, mask));
    }
    // As under Nomad's own drivers, `alloc/` can be named from the task's directory.
    let _ = rustix::fs::symlinkat("../alloc", &task_dir, "alloc");

    let tmpfs = fresh("tmpfs", &[("mode", "0755")], inert)?;
    attach(&tmpfs, &task_dir)?;
    let root = Dir::open(&path_of(&tmpfs))?;
    for (path, content) in &view.files {
        root.put(path.strip_prefix("/")?, content.as_bytes(), Ownership::public())?;
    }
    for (tree, target) in &trees {
        mount_at(&root, tree, target)
            .with_context(|| format!("cannot mount at {target:?}; choose another destination"))?;
    }

    rustix::process::fchdir(&root)?;
    rustix::process::pivot_root(".", ".").context("cannot change the root")?;
    unmount(".", UnmountFlags::DETACH)?;
    for (link, target) in LINKS {
        symlink(target, link).with_context(|| format!("cannot make {link}; mount nothing over it"))?;
    }
    Ok(mount_remount(
        "/",
        MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV,
        "",
    )?)
}

/// A detached copy of the mounts at and below `source`.
fn copy(source: impl AsFd, access: Access) -> Result<OwnedFd> {
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    let tree = open_tree(source, "", flags | OpenTreeFlags::AT_EMPTY_PATH | OpenTreeFlags::AT_RECURSIVE)?;
    let mut attributes = Attributes::MOUNT_ATTR_NOSUID;
    attributes.set(Attributes::MOUNT_ATTR_RDONLY, !access.write && !access.create);
    sys::restrict_mounts(tree.as_fd(), attributes)?;
    Ok(tree)
}

fn fresh(kind: &str, options: &[(&str, &str)], attributes: Attributes) -> Result<OwnedFd> {
    let make = || {
        let context = fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        options.iter().try_for_each(|(key, value)| fsconfig_set_string(&context, *key, *value))?;
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)
    };
    make().with_context(|| format!("cannot mount {kind}"))
}

/// The way to `target` may lead through directories that a task can write, so it goes by descriptor.
fn mount_at(root: &Dir, tree: &OwnedFd, target: &Path) -> Result<()> {
    let target = target.strip_prefix("/")?;
    if fs::metadata(path_of(tree))?.is_dir() {
        return attach(tree, root.make(target, Ownership::public())?);
    }
    let (parent, name) = target.parent().zip(target.file_name()).context("it names no file")?;
    let parent = root.make(parent, Ownership::public())?;
    let point = match parent.open_entry(name, OFlags::PATH) {
        Err(error) if is_missing(&error) => parent.open_entry(name, OFlags::CREATE | OFlags::EXCL)?,
        present => present?,
    };
    attach(tree, point)
}

fn attach(tree: &OwnedFd, point: impl AsFd) -> Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    Ok(move_mount(tree, "", point, "", flags)?)
}
