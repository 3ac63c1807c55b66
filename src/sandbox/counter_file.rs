//! A file of a cgroup's counters. Finding it costs more than reading it, so it is kept open.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(super) struct CounterFile(File);

impl CounterFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// The values on these lines of a `name value` file.
    pub fn named<const N: usize>(&self, names: [&str; N]) -> Option<[u64; N]> {
        self.parse(|text| {
            let mut values = [0; N];
            for (value, name) in values.iter_mut().zip(names) {
                let digits = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '))?;
                *value = digits.parse().ok()?;
            }
            Some(values)
        })
    }

    pub fn first(&self) -> Option<u64> {
        self.parse(|text| text.split_whitespace().find_map(|word| word.parse().ok()))
    }

    fn parse<T>(&self, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let mut page = [0; 4096];
        let length = self.0.read_at(&mut page, 0).ok()?;
        parse(str::from_utf8(&page[..length]).ok()?)
    }
}
