//! Finding out whose data a directory holds, so that a task can run as that user.
//!
//! The task comes to its data, and not the data to the task. That needs no `chown` and no support from
//! the file system, so it works on NFS, and takes the same time for a volume of any size.

use std::collections::VecDeque;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use crate::dir::{Dir, open_without_links};
use crate::sys::path_of;

/// For each of the directories that are searched.
const MOST_ENTRIES: usize = 256;
const MOST_LEVELS: usize = 3;

/// The wanted ids that own something at the top of `dirs`. The owner of the oldest file comes first, so
/// that a later file of another user does not change the choice.
pub(super) fn find(dirs: &[PathBuf], is_wanted: impl Fn(u32) -> bool) -> Vec<u32> {
    let mut files = Vec::new();
    for dir in dirs {
        files.extend(search(dir, &is_wanted));
    }
    files.sort();
    let mut owners = Vec::new();
    for (_, uid) in files {
        if !owners.contains(&uid) {
            owners.push(uid);
        }
    }
    owners
}

/// What cannot be read is passed over: NFS may keep root out of a directory.
fn search(top: &Path, is_wanted: impl Fn(u32) -> bool) -> Vec<(SystemTime, u32)> {
    let mut found = Vec::new();
    let mut entries_left = MOST_ENTRIES;
    let mut queue = VecDeque::new();
    if let Ok(entry) = open_without_links(top) {
        queue.push_back((std::fs::File::from(entry), 0));
    }
    while let Some((entry, level)) = queue.pop_front() {
        let Ok(metadata) = entry.metadata() else { continue };
        // A directory that is open to all serves any user, and Nomad makes such ones for `nobody`.
        let is_open_to_all = metadata.is_dir() && metadata.mode() & 0o007 == 0o007;
        if is_wanted(metadata.uid()) && !is_open_to_all {
            let made_at = metadata.created().or(metadata.modified()).unwrap_or(SystemTime::UNIX_EPOCH);
            found.push((made_at, metadata.uid()));
        } else if metadata.is_dir() && level < MOST_LEVELS {
            let Ok(dir) = Dir::open(&path_of(&entry)) else { continue };
            for name in dir.entries().take(entries_left) {
                entries_left -= 1;
                if let Ok(inner) = dir.find(name) {
                    queue.push_back((inner, level + 1));
                }
            }
        }
    }
    found
}
