//! The system calls that have no safe wrapper. This is the only module with `unsafe`.
#![allow(unsafe_code)]

use std::fs;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::PathBuf;

use nix::unistd::ForkResult;
use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::Pid;
use tokio::io::unix::AsyncFd;

/// Proof that the process has one thread and owns no descriptor above 2: a fresh supervisor.
#[derive(Clone, Copy)]
pub struct SingleThreaded(());

impl SingleThreaded {
    /// Closes whatever descriptors were inherited. Call it first in `main`, and start no thread after.
    pub fn claim() -> io::Result<Self> {
        if fs::read_dir("/proc/self/task")?.count() != 1 {
            return Err(io::Error::other("the process has several threads"));
        }
        // SAFETY: nothing has been opened yet, so no Rust value owns a descriptor.
        unsafe { close_all_but(None) }?;
        Ok(Self(()))
    }

    /// In a forked child: closes every descriptor above 2 but `report`, runs `last`, which is meant to
    /// exec and to use no descriptor of the parent's, and writes its error to `report` if it returns.
    pub fn finish_child(self, report: &fs::File, last: impl FnOnce() -> anyhow::Error) -> ! {
        // SAFETY: the values that own these descriptors are never dropped, since this does not return.
        let closed = unsafe { close_all_but(Some(report.as_raw_fd())) };
        Self::abandon_child(report, &closed.map_or_else(Into::into, |()| last()))
    }

    pub fn abandon_child(mut report: &fs::File, error: &anyhow::Error) -> ! {
        let _ = io::Write::write_all(&mut report, format!("{error:#}").as_bytes());
        std::process::exit(127)
    }

    /// Returns the child's id in the parent, and `None` in the child.
    pub fn fork(self) -> io::Result<Option<Pid>> {
        // SAFETY: with one thread, no lock can be held across the fork.
        Ok(match unsafe { nix::unistd::fork() }? {
            ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
            ForkResult::Child => None,
        })
    }
}

/// # Safety
/// No value that owns one of the closed descriptors may be used or dropped afterwards.
unsafe fn close_all_but(kept: Option<RawFd>) -> io::Result<()> {
    let number = |entry: io::Result<fs::DirEntry>| entry.ok()?.file_name().to_str()?.parse().ok();
    let open: Vec<RawFd> = fs::read_dir("/proc/self/fd")?.filter_map(number).collect();
    for fd in open.into_iter().filter(|fd| *fd > 2 && Some(*fd) != kept) {
        // SAFETY: the caller vouches for it.
        unsafe { libc::close(fd) };
    }
    Ok(())
}

/// A path that names an open file, for calls that take no descriptor.
pub fn path_of(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}

/// Ignored signals stay ignored across `exec`, and a task must not inherit the agent's choices.
pub fn restore_default_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default disposition runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

pub fn async_fd(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open and unchanged for as long as it is owned.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Adds `attributes` to a mount and to every mount below it, and sets their propagation.
pub fn restrict_mounts(
    tree: BorrowedFd,
    attributes: MountAttrFlags,
    propagation: MountPropagationFlags,
) -> io::Result<()> {
    let change = libc::mount_attr {
        attr_set: attributes.bits().into(),
        attr_clr: 0,
        propagation: propagation.bits().into(),
        userns_fd: 0,
    };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the path is a C string, and the size passed is that of `change`, which outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &change,
            size_of_val(&change),
        )
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}

/// The kernel's Landlock version, if Landlock is switched on.
pub fn landlock_abi() -> Option<u32> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the kernel reads no memory.
    let abi = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) };
    abi.try_into().ok()
}

/// Keeps a statically linked glibc from loading the host's resolver modules, which were built for
/// another glibc. Call it before any thread starts.
pub fn use_built_in_resolver() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                order: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: both arguments are C strings, and no lookup runs meanwhile.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}

/// glibc would give each thread for file I/O a heap of its own, which it never gives back whole. Call it before any
/// thread starts.
pub fn share_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a limit for later allocations.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
}

/// A variable for our own processes. glibc's cache of freed blocks would keep a page for each, which
/// [`return_free_memory`] cannot give back. The proxy is no slower without it.
pub const NO_MALLOC_CACHE: (&str, &str) = ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0");

/// glibc keeps what a burst of work has freed, unless it is asked.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
