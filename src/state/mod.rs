//! What must survive a crash: versioned records, each replaced atomically.
//!
//! ```text
//! lock                         held by the one plugin that uses the directory
//! control.sock                 for `status` and `rotate`
//! tokens/<id>.json             one task's tokens, and what is still owed for them
//! tasks/<id>/task.json         a task that Nomad started
//! tasks/<id>/supervisor.sock   the way to its process; a PID is never stored
//! tasks/<id>/exit.json         how it ended, written by its supervisor
//! tasks/<id>/stop.json         a stop that has begun and not reached the supervisor
//! users/<uid>                  a link to the directory of the task that has this id
//! ```

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every record. A release that changes one raises it and migrates on reading.
pub const FORMAT: u32 = 1;

pub const CONTROL_SOCKET: &str = "control.sock";
pub const TOKENS: &str = "tokens";
pub const TASKS: &str = "tasks";
pub const USERS: &str = "users";

pub fn default_dir() -> PathBuf {
    match std::env::home_dir() {
        Some(home) if !rustix::process::geteuid().is_root() => home.join(".local/state/nomad-driver-keeper"),
        _ => "/var/lib/nomad-driver-keeper".into(),
    }
}

/// The exclusive use of a state directory, for as long as this value or the process lives.
pub struct Lock {
    pub dir: PathBuf,
    _file: File,
}

impl Lock {
    /// Creates the directory if need be, and makes it private.
    pub fn take(dir: &Path) -> Result<Self> {
        for part in [TOKENS, TASKS, USERS] {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(dir.join(part));
            created.with_context(|| {
                format!("cannot create state_dir {dir:?}; choose one that the agent may write")
            })?;
        }
        let is_ours = fs::metadata(dir)?.uid() == rustix::process::geteuid().as_raw();
        ensure!(is_ours, "state_dir {dir:?} belongs to another user; give it to the agent's user");
        fs::set_permissions(dir, fs::Permissions::from_mode(0o700))?;

        let mut file =
            File::options().create(true).truncate(false).read(true).write(true).open(dir.join("lock"))?;
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                "state_dir {dir:?} is in use by another agent's plugin (PID {}); give each agent its own state_dir",
                io::read_to_string(&file)?
            ),
            other => other?,
        }
        // Only for that message, so a full disk must not keep us from the tasks.
        let _ = file.set_len(0).and_then(|()| write!(file, "{}", std::process::id()));
        Ok(Self { dir: dir.to_owned(), _file: file })
    }
}

/// An open directory of records. It stays usable after a change of root.
pub struct Records {
    dir: File,
    path: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    record: T,
}

impl Records {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self {
            dir: File::open(path).with_context(|| format!("cannot open {path:?}"))?,
            path: path.to_owned(),
        })
    }

    /// A name for `file` that fits in a socket address, however long the directory's own path is.
    pub fn short_path(&self, file: &str) -> PathBuf {
        crate::sys::path_of(&self.dir).join(file)
    }

    /// The names in the directory, without half-written files.
    pub fn names(&self) -> Result<Vec<String>> {
        let entries =
            fs::read_dir(&self.path)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(entries.filter(|name| !name.starts_with('.')).collect())
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(name);
        let mut bytes = Vec::new();
        match rustix::fs::openat(&self.dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return Ok(None),
            opened => opened.map_err(io::Error::from).and_then(|fd| File::from(fd).read_to_end(&mut bytes)),
        }
        .with_context(|| format!("cannot read {path:?}"))?;

        // The parser's own message could quote a token.
        let damaged =
            |error: serde_json::Error| anyhow::anyhow!("{path:?} is damaged at column {}", error.column());
        let Versioned::<serde::de::IgnoredAny> { format, .. } =
            serde_json::from_slice(&bytes).map_err(damaged)?;
        if format != FORMAT {
            return Err(TooNew { path, format }.into());
        }
        Ok(Some(serde_json::from_slice::<Versioned<T>>(&bytes).map_err(damaged)?.record))
    }

    /// Once this returns, the record survives a power cut.
    pub fn write(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let write = || -> io::Result<()> {
            let draft = format!(".{name}");
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(&self.dir, &draft, flags, Mode::RUSR | Mode::WUSR)?);
            file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, record })?)?;
            file.sync_data()?;
            rustix::fs::renameat(&self.dir, &draft, &self.dir, name)?;
            self.dir.sync_all()
        };
        write().with_context(|| format!("cannot write {:?}", self.path.join(name)))
    }

    /// Removes a record, and any draft of it that a crash left.
    pub fn remove(&self, name: &str) {
        for name in [&format!(".{name}"), name] {
            let _ = rustix::fs::unlinkat(&self.dir, name, rustix::fs::AtFlags::empty());
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{path:?} has format {format}, and this release reads format {FORMAT}; install the release that wrote it"
)]
pub struct TooNew {
    path: PathBuf,
    format: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_record_is_refused_by_name_and_never_quoted() {
        let dir = tempfile::tempdir().unwrap();
        let records = Records::open(dir.path()).unwrap();
        records.write("good", &7).unwrap();
        fs::write(dir.path().join("new"), r#"{"format":2,"record":{}}"#).unwrap();
        fs::write(dir.path().join("bad"), r#"{"format":1,"record":"s3cret"}"#).unwrap();

        assert_eq!(records.read("good").unwrap(), Some(7));
        assert_eq!(records.read::<u8>("none").unwrap(), None);
        assert!(records.read::<u8>("new").unwrap_err().is::<TooNew>());
        let message = format!("{:#}", records.read::<u8>("bad").unwrap_err());
        assert!(message.contains("bad\" is damaged") && !message.contains("s3cret"), "{message}");
    }
}
