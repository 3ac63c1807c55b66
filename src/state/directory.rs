//! The state directory itself: its parts, its two locks, and whether it can be written.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};

pub const CONTROL_SOCKET: &str = "control.sock";
pub const DAEMON_SOCKET: &str = "daemon.sock";
pub const DRIVER_SOCKET: &str = "driver.sock";
pub const ENDPOINTS_SOCKET: &str = "endpoints.sock";
pub const RELAY_HTTP_SOCKET: &str = "relay/http.sock";
pub const RELAY_GRPC_SOCKET: &str = "relay/grpc.sock";
pub const CRASH_LOG: &str = "crash.log";
pub const TOKENS: &str = "tokens";
pub const FILES: &str = "files";
pub const LOGINS: &str = "logins";
pub const TASKS: &str = "tasks";
pub const USERS: &str = "users";
pub const TASK_FILE: &str = "task.json";
pub const STOP_FILE: &str = "stop.json";
const RELAY: &str = "relay";
const LOCK: &str = "lock";

/// Stored moments and supervisors belong to one boot.
pub fn boot_id() -> Result<String> {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the boot id")?;
    Ok(id.trim().to_owned())
}

/// Creates the directory if need be, and makes it private.
fn create(dir: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    created
        .with_context(|| format!("cannot create state_dir {dir:?}; choose one that the agent may write"))?;
    let metadata = fs::metadata(dir)?;
    let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
    ensure!(is_ours, "state_dir {dir:?} belongs to another user; give it to the agent's user");
    if metadata.mode() & 0o777 != 0o700 {
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;
    }
    Ok(())
}

/// Fails if a record could not be written now.
pub fn try_write(dir: &Path) -> Result<()> {
    let probe = dir.join(format!(".probe-{:016x}", fastrand::u64(..)));
    let written = fs::write(&probe, [b' '; 8192]);
    let _ = fs::remove_file(&probe);
    written.with_context(|| format!("state_dir {dir:?} cannot be written; give it room, or make it writable"))
}

/// A lock that lasts for as long as this value or the process.
pub struct Lock {
    file: File,
    path: PathBuf,
}

impl Lock {
    /// A plugin ends with its agent, so this tells a live agent from one that has gone.
    pub fn for_agent(dir: &Path) -> Result<Self> {
        create(dir)?;
        let file = File::open(dir)?;
        match file.try_lock() {
            Ok(()) => Ok(Self { file, path: dir.to_owned() }),
            Err(TryLockError::WouldBlock) => bail!(
                "state_dir {dir:?} is in use by another agent's plugin; give each agent its own state_dir"
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {dir:?}")),
        }
    }

    pub fn for_daemon(dir: &Path) -> Result<Self> {
        create(dir)?;
        for part in [TOKENS, FILES, LOGINS, TASKS, USERS, RELAY] {
            create(&dir.join(part))?;
        }
        let path = dir.join(LOCK);
        // Opened for reading, so that a read-only disk does not keep us from the tasks.
        let flags = OFlags::RDONLY | OFlags::CREATE | OFlags::CLOEXEC;
        let opened = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR);
        let file = File::from(opened.with_context(|| format!("cannot open {path:?}"))?);
        file.try_lock().with_context(|| format!("cannot lock {path:?}"))?;
        // The PID is only for people, so a full disk is no reason to fail either.
        let _ = fs::write(&path, std::process::id().to_string());
        Ok(Self { file, path })
    }

    /// Whether the locked file is gone from its path, as when the directory was deleted.
    pub fn is_deleted(&self) -> bool {
        match (self.file.metadata(), fs::metadata(&self.path)) {
            (Ok(ours), Ok(present)) => (ours.dev(), ours.ino()) != (present.dev(), present.ino()),
            (_, Err(error)) => error.kind() == std::io::ErrorKind::NotFound,
            (Err(_), Ok(_)) => false,
        }
    }
}

pub fn has_daemon(dir: &Path) -> bool {
    let file = File::open(dir.join(LOCK));
    file.is_ok_and(|file| matches!(file.try_lock(), Err(TryLockError::WouldBlock)))
}

/// For messages.
pub fn daemon_pid(dir: &Path) -> String {
    fs::read_to_string(dir.join(LOCK)).unwrap_or_default()
}
