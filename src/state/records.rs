//! Reading and writing one record.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, Mode, OFlags};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

/// The version that this release writes. A release that changes a record raises it and migrates on reading.
const FORMAT: u32 = 2;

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

/// A record whose format is known and not too new.
pub(super) struct RawRecord {
    pub format: u32,
    bytes: Vec<u8>,
    path: PathBuf,
}

/// The parser's own message is left out, as it could quote a token.
#[derive(Debug, thiserror::Error)]
pub(super) enum Unreadable {
    /// No release can read it.
    #[error("{path:?} is damaged at column {column}")]
    NotJson { path: PathBuf, column: usize },
    #[error("{path:?} is damaged at column {column}, or is not what this release expects")]
    Unexpected { path: PathBuf, column: usize },
    #[error(
        "{path:?} has format {format}, and this release reads formats up to {FORMAT}; install the release that wrote it"
    )]
    TooNew { path: PathBuf, format: u32 },
}

impl Records {
    pub fn open(path: &Path) -> Result<Self> {
        let dir = File::open(path).with_context(|| format!("cannot open {path:?}"))?;
        Ok(Self { dir, path: path.to_owned() })
    }

    /// A name for `file` that fits in a socket address, however long the directory's own path is.
    pub fn short_path(&self, file: &str) -> PathBuf {
        crate::sys::path_of(&self.dir).join(file)
    }

    /// The names in the directory, without half-written files.
    pub fn names(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if !name.starts_with('.') {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// For a record that is the same in every format.
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.read_raw(name)?.map(|raw| raw.parse()).transpose()
    }

    pub(super) fn read_raw(&self, name: &str) -> Result<Option<RawRecord>> {
        let path = self.path.join(name);
        let mut bytes = Vec::new();
        let read = match rustix::fs::openat(&self.dir, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
        {
            Ok(fd) => File::from(fd).read_to_end(&mut bytes),
            Err(rustix::io::Errno::NOENT) => return Ok(None),
            Err(errno) => Err(errno.into()),
        };
        read.with_context(|| format!("cannot read {path:?}"))?;

        match serde_json::from_slice::<Versioned<IgnoredAny>>(&bytes) {
            Ok(Versioned { format, .. }) if format > FORMAT => {
                Err(Unreadable::TooNew { path, format }.into())
            }
            Ok(Versioned { format, .. }) => Ok(Some(RawRecord { format, bytes, path })),
            Err(error) => Err(Unreadable::NotJson { path, column: error.column() }.into()),
        }
    }

    /// Once this returns, the record survives a power cut.
    pub fn write(&self, name: &str, record: &impl Serialize) -> Result<()> {
        let draft = format!(".{name}");
        let write = || -> io::Result<()> {
            let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
            let file = File::from(rustix::fs::openat(&self.dir, &draft, flags, Mode::RUSR | Mode::WUSR)?);
            let mut writer = BufWriter::new(file);
            serde_json::to_writer(&mut writer, &Versioned { format: FORMAT, record })?;
            writer.into_inner()?.sync_data()?;
            rustix::fs::renameat(&self.dir, &draft, &self.dir, name)?;
            self.dir.sync_all()
        };
        write().with_context(|| format!("cannot write {:?}", self.path.join(name)))
    }

    /// Removes a record, and any draft of it that a crash left.
    pub fn remove(&self, name: &str) {
        for name in [&format!(".{name}"), name] {
            let _ = rustix::fs::unlinkat(&self.dir, name, AtFlags::empty());
        }
    }
}

impl RawRecord {
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        match serde_json::from_slice::<Versioned<T>>(&self.bytes) {
            Ok(versioned) => Ok(versioned.record),
            Err(error) => {
                Err(Unreadable::Unexpected { path: self.path.clone(), column: error.column() }.into())
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_record_is_refused_by_name_and_never_quoted() {
        let dir = tempfile::tempdir().unwrap();
        let records = Records::open(dir.path()).unwrap();
        records.write("good", &7).unwrap();
        fs::write(dir.path().join("new"), r#"{"format":3,"record":{}}"#).unwrap();
        fs::write(dir.path().join("bad"), r#"{"format":1,"record":"s3cret"}"#).unwrap();

        assert_eq!(records.read("good").unwrap(), Some(7));
        assert_eq!(records.read::<u8>("none").unwrap(), None);
        assert!(records.read::<u8>("new").unwrap_err().to_string().contains("new\" has format 3"));
        let message = format!("{:#}", records.read::<u8>("bad").unwrap_err());
        assert!(message.contains("bad\" is damaged") && !message.contains("s3cret"), "{message}");
    }
}
