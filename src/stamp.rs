//! Telling one content of a path from another, without reading it.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

#[derive(Clone, Copy, PartialEq)]
pub struct Stamp {
    /// With its device.
    pub inode: (u64, u64),
    changed: (i64, i64),
}

impl Stamp {
    pub fn of(file: &Metadata) -> Self {
        Self { inode: (file.dev(), file.ino()), changed: (file.ctime(), file.ctime_nsec()) }
    }

    /// `None` if there is no such file.
    pub fn at(path: impl AsRef<Path>) -> Option<Self> {
        Some(Self::of(&path.as_ref().metadata().ok()?))
    }
}
