//! Building a task's root: an empty tmpfs with the paths of its [`View`] mounted into it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::mount::{
    MountAttrFlags as Attributes, MountFlags, MountPropagationFlags, UnmountFlags, mount_change,
    mount_remount, unmount,
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::host_files::{COPIES_DIR, HostFiles};
use super::link_guard::{self, Pins};
use super::mount_point::MountPoints;
use super::mount_tree::{INERT, attach, copy, copy_one, copy_private, fresh, make_private};
use super::shm::ShmDir;
use super::view::{TASK_DIR, View};
use crate::config::Access;
use crate::dir::{Dir, Ownership};
use crate::sys::path_of;

const LINKS: [(&str, &str); 7] = [
    ("/local", "task/local"),
    ("/secrets", "task/secrets"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];

/// As container runtimes hide them: firmware tables, and power readings that give away what the CPU works on.
const HIDDEN_IN_SYS: [&str; 2] = ["/sys/firmware", "/sys/devices/virtual/powercap"];

/// What the supervisor looks after while the task runs.
#[derive(Default)]
pub(super) struct Root {
    pub shm_dirs: Vec<ShmDir>,
    pub host_files: Option<HostFiles>,
}

/// A mount namespace with nothing in it. Each task's is a copy of this one, since the host's has two
/// mounts for every task, and copying those would make each start slower than the last.
pub struct EmptyMountNs(pub OwnedFd);

impl EmptyMountNs {
    pub fn new() -> Result<Self> {
        let make = || -> Result<Self> {
            unshare(CloneFlags::CLONE_FS | CloneFlags::CLONE_NEWNS)?;
            let namespace = File::open("/proc/thread-self/ns/mnt")?;
            replace_root()?;
            Ok(Self(namespace.into()))
        };
        let made = std::thread::spawn(make).join().expect("a panic aborts the process");
        made.context("cannot make a mount namespace; the agent needs CAP_SYS_ADMIN")
    }
}

/// The caller has a PID namespace of its own.
pub(super) fn enter_new_root(view: &View, EmptyMountNs(empty_ns): EmptyMountNs) -> Result<Root> {
    // This changes a mount of the host's, so it must precede any change of namespace.
    link_guard::guard_secrets(&Dir::open(&view.task_dir)?).context("cannot guard secrets/ against links")?;
    let host_root = File::open("/")?;
    if view.extra_grants().next().is_some() {
        // A pinned mount namespace, such as snapd's in /run, cannot be moved, and this copy leaves it out.
        unshare(CloneFlags::CLONE_NEWNS)?;
    }
    // The sources first, while the host's files can be reached.
    let task_dir = Dir::open(&view.task_dir)?;
    let alloc_dir = Dir::open(&view.task_dir.with_file_name("alloc"))?;
    let task_pins = Pins::for_task_dir(&task_dir)?;
    let alloc_pins = Pins::for_alloc_dir(&alloc_dir)?;
    let task_tree = copy(&task_dir, Access::ALL)?;
    let alloc_tree = copy(&alloc_dir, Access::ALL)?;
    let mut trees = vec![
        (fresh("proc", &[], INERT | Attributes::MOUNT_ATTR_NOEXEC)?, Path::new("/proc")),
        (
            fresh("devpts", &[("ptmxmode", "0666"), ("mode", "0600")], Attributes::MOUNT_ATTR_NOSUID)?,
            Path::new("/dev/pts"),
        ),
    ];
    if view.has_sys {
        // A new mount shows the network that we have joined, and none of the host's mounts below /sys.
        let attributes = INERT | Attributes::MOUNT_ATTR_NOEXEC | Attributes::MOUNT_ATTR_RDONLY;
        trees.push((fresh("sysfs", &[], attributes)?, Path::new("/sys")));
        for path in HIDDEN_IN_SYS.map(Path::new) {
            if path.exists() {
                trees.push((empty_dir()?, path));
            }
        }
    }
    for grant in &view.grants {
        let tree =
            copy(grant.open()?, grant.access).with_context(|| format!("cannot mount {:?}", grant.source))?;
        if !grant.follows_host_mounts {
            make_private(&tree)?;
        }
        trees.push((tree, &grant.target));
    }
    // Nomad keeps the task's Vault token in `private`, for its own use.
    let private = Path::new(TASK_DIR).join("private");
    for mask in view.masks.iter().chain([&private]) {
        trees.push((empty_dir()?, mask));
    }

    move_into_link_name_space(empty_ns.as_fd(), Some(LinkNameSpaceType::Mount))
        .context("cannot enter a mount namespace; the agent needs CAP_SYS_CHROOT")?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    replace_root()?;
    let root = Dir::open(Path::new("/"))?;
    for (path, content) in &view.files {
        root.put(path.strip_prefix("/")?, content.as_bytes(), Ownership::public())?;
    }
    task_pins.mount(&root, TASK_DIR)?;
    alloc_pins.mount(&root, "/alloc")?;
    let mut points = MountPoints::new(&root, view);
    points.mount(&task_tree, Path::new(TASK_DIR))?;
    link_guard::follow_links_in(&Path::new(TASK_DIR).join("secrets"))?;
    points.mount(&alloc_tree, Path::new("/alloc"))?;
    // These are copied from the task's mounts. A copy from the host's would look at every task's mounts there.
    points.mount(&copy_private(root.enter("alloc/logs")?)?, Path::new("/alloc/logs"))?;
    let tmp = root.enter(Path::new(TASK_DIR).strip_prefix("/")?.join("tmp"))?;
    points.mount(&copy(&tmp, Access::ALL)?, Path::new("/tmp"))?;
    if view.has_var_tmp {
        points.mount(&copy(&tmp, Access::ALL)?, Path::new("/var/tmp"))?;
    }
    let mut shm_dirs = vec![mount_shm_dir(&mut points, "/dev/shm")?];
    if view.has_run {
        shm_dirs.push(mount_shm_dir(&mut points, "/run")?);
    }
    for (tree, target) in &trees {
        points
            .mount(tree, target)
            .with_context(|| format!("cannot mount at {target:?}; choose another destination"))?;
    }
    for (link, target) in LINKS {
        symlink(target, link).with_context(|| format!("cannot make {link}; mount nothing over it"))?;
    }
    for (link, target) in &view.links {
        points.link(link, target).with_context(|| format!("cannot link {link:?} to {target:?}"))?;
    }

    let mut host_files = None;
    if !view.host_files.is_empty() {
        // This second mount stays writable for us when the task's root no longer is.
        let copies = copy_one(root.make(Path::new(COPIES_DIR).strip_prefix("/")?, Ownership::public())?)?;
        host_files = Some(HostFiles::copy(host_root, Dir::open(&path_of(&copies))?, &view.host_files)?);
    }
    let read_only = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
    for cover in &points.covers {
        mount_remount(path_of(&root.enter(cover)?), read_only, "")?;
    }
    mount_remount("/", read_only, "")?;
    Ok(Root { shm_dirs, host_files })
}

fn empty_dir() -> Result<OwnedFd> {
    fresh("tmpfs", &[("mode", "0755")], INERT | Attributes::MOUNT_ATTR_RDONLY)
}

fn mount_shm_dir(points: &mut MountPoints, path: &str) -> Result<ShmDir> {
    let tmpfs = fresh("tmpfs", &[("mode", "1777")], INERT)?;
    points.mount(&tmpfs, Path::new(path))?;
    Ok(ShmDir(copy_one(&tmpfs)?))
}

/// Does by mounts what Landlock otherwise adds to a root of the task's own.
pub(super) fn stand_in_for_landlock() -> Result<()> {
    // A task that runs as root could otherwise write to /proc/sys.
    let inert = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount_remount("/proc", MountFlags::BIND | MountFlags::RDONLY | inert, "")?;
    // In a user namespace a task could drop the mounts that pin names. The kernel gives none to a
    // process whose root is not that of its mount namespace, so we move into a copy of the root.
    let inner_root = copy(File::open("/")?, Access::ALL)?;
    attach(&inner_root, File::open("/dev")?)?;
    rustix::process::fchdir(&inner_root)?;
    Ok(rustix::process::chroot(".")?)
}

/// With an empty tmpfs.
fn replace_root() -> Result<()> {
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let tmpfs = fresh("tmpfs", &[("mode", "0755")], INERT)?;
    attach(&tmpfs, File::open("/")?)?;
    rustix::process::fchdir(&tmpfs)?;
    rustix::process::pivot_root(".", ".").context("cannot change the root")?;
    Ok(unmount(".", UnmountFlags::DETACH)?)
}
