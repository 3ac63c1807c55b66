//! Log files under Nomad's names: `web.stdout.0`, `web.stdout.1` and so on.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek, SeekFrom, Take, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::Result;
use rustix::fs::{OFlags, fcntl_setfl};

use crate::dir::Dir;

/// A line up to this long is never split between two files.
const LONGEST_WHOLE_LINE: u64 = 32 * 1024;

pub struct Rotator {
    dir: Dir,
    name: String,
    largest: u64,
    most_files: u64,
    index: u64,
    /// With the room that is left in it. `None` when the next write begins a file.
    file: Option<(File, u64)>,
}

impl Rotator {
    /// It goes on with the last file, if there is room in it and `may_append`.
    pub fn open(dir: Dir, name: String, largest: u64, most_files: u64, may_append: bool) -> Result<Self> {
        let mut rotator = Self { dir, name, largest, most_files, index: 0, file: None };
        let last = rotator.indexes()?.max();
        if may_append && let Some(last) = last {
            rotator.file = rotator.reopen(last);
            rotator.index = last;
        }
        // `nomad alloc logs -f` needs a file to wait on.
        if rotator.file.is_none() {
            rotator.file = Some(rotator.begin_file()?);
        }
        Ok(rotator)
    }

    /// `None` if the file is full, or is not one that we made.
    fn reopen(&self, index: u64) -> Option<(File, u64)> {
        let (file, metadata) =
            self.dir.open_file(self.name_of(index), OFlags::WRONLY | OFlags::APPEND).ok()?;
        let is_ours = metadata.uid() == rustix::process::geteuid().as_raw();
        if !is_ours || !leaves_a_line(metadata.len(), self.largest) {
            return None;
        }
        Some((file, self.largest - metadata.len()))
    }

    pub fn dir(&self) -> &Dir {
        &self.dir
    }

    /// Whether this much is too far from the end of the file for its lines to matter.
    pub fn fits_unscanned(&self, length: usize) -> bool {
        self.file.as_ref().is_some_and(|(_, room)| leaves_a_line(length as u64, *room))
    }

    /// Like [`Self::write`], for a chunk that it [can take unscanned](Self::fits_unscanned).
    pub fn write_from(&mut self, mut chunk: Take<impl Read>) {
        if let Some((file, room)) = &mut self.file {
            // The kernel splices into no file that is open for appending.
            let _ = fcntl_setfl(&*file, OFlags::empty());
            *room -= file.seek(SeekFrom::End(0)).and_then(|_| io::copy(&mut chunk, file)).unwrap_or(0);
            let _ = fcntl_setfl(&*file, OFlags::APPEND);
        }
        let _ = io::copy(&mut chunk, &mut io::sink());
    }

    /// What cannot be written, as on a full disk, is dropped: the task must not hang on its logs.
    pub fn write(&mut self, mut chunk: &[u8]) {
        while !chunk.is_empty() {
            let Ok((mut file, room)) = self.file.take().map_or_else(|| self.begin_file(), Ok) else { return };
            let (length, is_full) = portion(chunk, room);
            let (now, later) = chunk.split_at(length);
            if file.write_all(now).is_err() {
                self.file = Some((file, room));
                return;
            }
            if !is_full {
                self.file = Some((file, room - length as u64));
            }
            chunk = later;
        }
    }

    fn begin_file(&mut self) -> Result<(File, u64)> {
        let present: Vec<_> = self.indexes()?.collect();
        self.index = present.iter().max().map_or(self.index, |last| last.max(&self.index) + 1);
        let file = self.dir.open_entry(
            self.name_of(self.index),
            OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL,
        )?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        for old in present.into_iter().filter(|old| old + self.most_files <= self.index) {
            self.dir.remove(&self.name_of(old));
        }
        Ok((file, self.largest))
    }

    fn indexes(&self) -> Result<impl Iterator<Item = u64>> {
        let index = |name: String| {
            name.strip_prefix(&self.name)?.strip_prefix('.')?.parse::<u32>().ok().map(u64::from)
        };
        Ok(self.dir.names()?.filter_map(index))
    }

    fn name_of(&self, index: u64) -> String {
        format!("{}.{index}", self.name)
    }
}

fn leaves_a_line(length: u64, room: u64) -> bool {
    length + LONGEST_WHOLE_LINE <= room
}

/// How much of `chunk` goes into a file with this much room, and whether that ends the file.
fn portion(chunk: &[u8], room: u64) -> (usize, bool) {
    if leaves_a_line(chunk.len() as u64, room) {
        return (chunk.len(), false);
    }
    let fits = &chunk[..chunk.len().min(room as usize)];
    match fits.iter().rposition(|byte| *byte == b'\n').map(|newline| newline + 1) {
        Some(length) if room - (length as u64) < LONGEST_WHOLE_LINE => (length, true),
        _ => (fits.len(), fits.len() as u64 == room),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const LARGEST: u64 = 3 * LONGEST_WHOLE_LINE;

    fn files_after(writes: &[&[u8]], most_files: u64) -> Vec<Vec<u8>> {
        let scratch = tempfile::tempdir().unwrap();
        let open = || {
            Rotator::open(Dir::open(scratch.path()).unwrap(), "t.stdout".into(), LARGEST, most_files, true)
                .unwrap()
        };
        let mut rotator = open();
        writes.iter().for_each(|chunk| rotator.write(chunk));
        let mut indexes: Vec<_> = rotator.indexes().unwrap().collect();
        indexes.sort();
        indexes
            .into_iter()
            .map(|index| fs::read(scratch.path().join(rotator.name_of(index))).unwrap())
            .collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn no_byte_is_lost_and_only_a_very_long_line_is_split(
            lengths in vec(prop_oneof![0..200usize, 0..32_000usize], 0..60),
            giant in proptest::option::of(32_000..200_000usize),
            chunk in 1000..70_000usize,
        ) {
            let lines = lengths.iter().chain(&giant).enumerate().map(|(n, length)| format!("{n}{}\n", "x".repeat(*length)));
            let output = lines.collect::<String>().into_bytes();
            let files = files_after(&output.chunks(chunk).collect::<Vec<_>>(), 99);
            prop_assert!(files.concat() == output);
            prop_assert!(files.iter().all(|file| file.len() as u64 <= LARGEST));
            prop_assert!(giant.is_some() || files.iter().all(|file| file.is_empty() || file.ends_with(b"\n")));
        }
    }

    #[test]
    fn only_the_newest_files_are_kept() {
        let [a, b, c] = [b'a', b'b', b'c'].map(|byte| vec![byte; LARGEST as usize]);
        assert!(files_after(&[&a, &b, &c], 2) == [b, c]);
    }
}
