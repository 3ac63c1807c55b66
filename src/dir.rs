//! Files below a directory that tasks can write to. Every name there is hostile: no link is
//! followed, no FIFO blocks us, and nothing is read without a limit.

use std::ffi::{OsStr, OsString};
use std::fs::{File, FileType, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, fchown};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, mkdirat, openat, openat2, renameat, unlinkat};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use crate::sys::path_of;

pub struct Dir {
    fd: OwnedFd,
    /// For messages only.
    path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
}

impl Ownership {
    pub fn of(file: &Metadata) -> Self {
        Self { uid: file.uid(), gid: file.gid(), mode: file.mode() & 0o7777 }
    }

    /// For a file that holds no secret.
    pub fn public() -> Self {
        Self {
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            mode: 0o644,
        }
    }

    pub fn private() -> Self {
        Self { mode: 0o600, ..Self::public() }
    }

    fn apply(self, file: &File) -> io::Result<()> {
        fchown(file, Some(self.uid), Some(self.gid))?;
        file.set_permissions(Permissions::from_mode(self.mode))
    }
}

const WALK: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

impl Dir {
    /// `path` itself is trusted: only the agent can change it.
    pub fn open(path: &Path) -> Result<Self> {
        let fd =
            rustix::fs::open(path, WALK, Mode::empty()).with_context(|| format!("cannot open {path:?}"))?;
        Ok(Self { fd, path: path.to_owned() })
    }

    pub fn enter(&self, path: impl AsRef<Path>) -> Result<Self> {
        self.walk(path.as_ref(), None)
    }

    /// Enters `path`, creating what is missing of it for files that have this ownership.
    pub fn make(&self, path: impl AsRef<Path>, ownership: Ownership) -> Result<Self> {
        self.walk(path.as_ref(), Some(Ownership { mode: 0o755, ..ownership }))
    }

    fn walk(&self, path: &Path, create: Option<Ownership>) -> Result<Self> {
        let mut dir = Self { fd: self.fd.try_clone()?, path: self.path.clone() };
        for part in path.components() {
            let Component::Normal(name) = part else { bail!("{path:?} leaves {:?}", self.path) };
            let is_new = create.is_some() && mkdirat(&dir.fd, name, Mode::RWXU).is_ok();
            let inner = dir.open_entry(name, WALK)?;
            if is_new && let Some(ownership) = create {
                ownership.apply(&inner)?;
            }
            dir = Self { fd: inner.into(), path: dir.path.join(name) };
        }
        Ok(dir)
    }

    /// Opens one name of this directory, whatever kind of file it is, unless it is a link.
    pub fn open_entry(&self, name: impl AsRef<OsStr>, flags: OFlags) -> Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let path = || self.path.join(name.as_ref());
        match openat(&self.fd, name.as_ref(), flags, Mode::RUSR | Mode::WUSR) {
            Ok(fd) => Ok(fd.into()),
            Err(Errno::LOOP | Errno::NOTDIR) => {
                Err(anyhow!("{:?} is a link or the wrong kind of file; remove it", path()))
            }
            Err(errno) => Err(io::Error::from(errno)).with_context(|| format!("cannot open {:?}", path())),
        }
    }

    pub fn open_file(&self, path: impl AsRef<Path>, flags: OFlags) -> Result<(File, Metadata)> {
        self.open_checked(path.as_ref(), flags, "plain file", FileType::is_file)
    }

    pub fn open_fifo(&self, name: &str, flags: OFlags) -> Result<File> {
        Ok(self.open_checked(name.as_ref(), flags, "FIFO", FileType::is_fifo)?.0)
    }

    /// Looks before it opens, as opening a device can be enough to do harm. A file with a second name
    /// is refused, since it could be one from elsewhere.
    fn open_checked(
        &self,
        path: &Path,
        flags: OFlags,
        kind: &str,
        is_kind: fn(&FileType) -> bool,
    ) -> Result<(File, Metadata)> {
        let found = self.find(path)?;
        let metadata = found.metadata()?;
        let path = self.path.join(path);
        ensure!(
            is_kind(&metadata.file_type()) && metadata.nlink() <= 1,
            "{path:?} is not a {kind} of its own; remove it"
        );
        let opened =
            rustix::fs::open(path_of(&found), flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty());
        Ok((opened.with_context(|| format!("cannot open {path:?}"))?.into(), metadata))
    }

    /// `None` if there is no such file.
    pub fn read(&self, path: impl AsRef<Path>, limit: usize) -> Result<Option<(Vec<u8>, Metadata)>> {
        let (file, metadata) = match self.open_file(&path, OFlags::RDONLY) {
            Err(error) if is_missing(&error) => return Ok(None),
            opened => opened?,
        };
        let mut content = Vec::new();
        file.take(limit as u64 + 1).read_to_end(&mut content)?;
        ensure!(content.len() <= limit, "{:?} is over {limit} bytes; remove it", self.path.join(path));
        Ok(Some((content, metadata)))
    }

    /// A descriptor that only names the entry, which may itself be a link.
    pub fn find(&self, path: impl AsRef<Path>) -> Result<File> {
        let (parent, name) = split(path.as_ref())?;
        self.enter(parent)?.open_entry(name, OFlags::PATH)
    }

    pub fn has(&self, path: impl AsRef<Path>) -> bool {
        self.find(path).is_ok()
    }

    /// Replaces a file in one step, unless it is as it should be.
    pub fn put(&self, path: impl AsRef<Path>, content: &[u8], ownership: Ownership) -> Result<()> {
        let (parent, name) = split(path.as_ref())?;
        let dir = self.make(parent, ownership)?;
        let present = dir.read(name, content.len()).ok().flatten();
        if present
            .is_some_and(|(present, metadata)| present == content && Ownership::of(&metadata) == ownership)
        {
            return Ok(());
        }
        dir.replace(name, |draft| {
            let mut file = dir.open_entry(draft, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            file.write_all(content)?;
            Ok(ownership.apply(&file)?)
        })
    }

    /// Writes over a file of the same length. Unlike [`Self::put`], a reader may see part of each version.
    pub fn overwrite(&self, path: &Path, content: &[u8], ownership: Ownership) -> Result<()> {
        let (mut file, metadata) = self.open_file(path, OFlags::WRONLY)?;
        ensure!(metadata.len() == content.len() as u64, "{:?} has another length", self.path.join(path));
        ownership.apply(&file)?;
        Ok(file.write_all(content)?)
    }

    /// Has `create` make an entry under a fresh name, and moves it over `name`.
    pub fn replace(&self, name: impl AsRef<OsStr>, create: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let draft = format!(".keeper-{:016x}", fastrand::u64(..));
        let replaced = create(&draft).and_then(|()| Ok(renameat(&self.fd, &draft, &self.fd, name.as_ref())?));
        replaced
            .inspect_err(|_| self.remove(&draft))
            .with_context(|| format!("cannot write {:?}", self.path.join(name.as_ref())))
    }

    pub fn remove(&self, path: &str) {
        let _ = split(path.as_ref())
            .and_then(|(parent, name)| Ok(unlinkat(self.enter(parent)?, name, AtFlags::empty())?));
    }

    /// Without `.` and `..`, and with names that are not UTF-8. None if the directory cannot be read.
    pub fn entries(&self) -> impl Iterator<Item = OsString> + use<> {
        let entries = rustix::fs::Dir::read_from(&self.fd).into_iter().flatten().map_while(Result::ok);
        let names = entries.map(|entry| OsStr::from_bytes(entry.file_name().to_bytes()).to_owned());
        names.filter(|name| name != "." && name != "..")
    }

    pub fn names(&self) -> Result<impl Iterator<Item = String> + use<>> {
        let entries = rustix::fs::Dir::read_from(&self.fd)?.map_while(Result::ok);
        Ok(entries.filter_map(|entry| entry.file_name().to_str().ok().map(str::to_owned)))
    }
}

impl AsFd for Dir {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// A descriptor that only names the file. It fails if any part of `path` is a link.
pub fn open_without_links(path: &Path) -> Result<OwnedFd> {
    match openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP) => {
            bail!("a link has taken the place of {path:?} or of a directory above it; remove it")
        }
        opened => opened.with_context(|| format!("cannot open {path:?}")),
    }
}

pub fn is_missing(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::NotFound)
}

fn split(path: &Path) -> Result<(&Path, &OsStr)> {
    path.parent().zip(path.file_name()).with_context(|| format!("{path:?} names no file"))
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn no_planted_name_reaches_a_file_outside() {
        let scratch = tempfile::tempdir().unwrap();
        let task = scratch.path().join("task");
        let canary = scratch.path().join("canary");
        fs::create_dir(&task).unwrap();
        fs::write(&canary, "canary").unwrap();
        symlink(&canary, task.join("symlink")).unwrap();
        symlink(scratch.path(), task.join("parent")).unwrap();
        fs::hard_link(&canary, task.join("hard")).unwrap();
        rustix::fs::mkfifoat(CWD, task.join("fifo"), Mode::RWXU).unwrap();
        File::create(task.join("huge")).unwrap().set_len(1 << 36).unwrap();

        let dir = Dir::open(&task).unwrap();
        // A reader's open would let this writer through.
        let fifo = task.join("fifo");
        let writer = std::thread::spawn(move || fs::write(fifo, "unread"));
        assert!((0..1000).all(|_| dir.read("fifo", 100).is_err()) && !writer.is_finished());
        for name in ["symlink", "hard", "fifo", "huge"] {
            assert!(dir.read(name, 100).is_err(), "{name}");
            dir.put(name, b"token", Ownership::public()).unwrap();
            assert_eq!(dir.read(name, 100).unwrap().unwrap().0, b"token");
        }
        for path in ["parent/canary", "../canary"] {
            assert!(dir.read(path, 100).is_err() && dir.put(path, b"token", Ownership::public()).is_err());
        }
        assert_eq!(fs::read_to_string(canary).unwrap(), "canary");
    }

    #[test]
    fn a_file_is_replaced_only_if_it_differs() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = Dir::open(scratch.path()).unwrap();
        let inode_after = |content: &[u8], mode| {
            dir.put("a/b", content, Ownership { mode, ..Ownership::public() }).unwrap();
            fs::metadata(scratch.path().join("a/b")).unwrap().ino()
        };
        let first = inode_after(b"one", 0o600);
        assert_eq!(inode_after(b"one", 0o600), first);
        let second = inode_after(b"one", 0o640);
        assert_ne!(second, first);
        assert_ne!(inode_after(b"two", 0o640), second);
    }
}
