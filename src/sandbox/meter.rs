//! A cgroup's use of CPU and memory, read every second for hundreds of tasks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cgroup;

/// `memory.stat` costs more than all the rest, so for a task at rest it is read only this often.
const IDLE_READINGS: u8 = 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub user: Duration,
    pub system: Duration,
    pub rss: u64,
    /// Known only from a cgroup.
    pub cache_and_total: Option<(u64, u64)>,
}

impl Usage {
    pub fn from_ticks(ticks: u64) -> Duration {
        Duration::from_millis(ticks * 1000 / rustix::param::clock_ticks_per_second())
    }
}

pub struct Meter {
    is_v2: bool,
    cpu: Counters,
    total: Counters,
    memory: Counters,
    last: Usage,
    repeats_left: u8,
}

impl Meter {
    pub fn open(cgroup: &Cgroup) -> io::Result<Self> {
        let is_v2 = matches!(cgroup, Cgroup::V2(_));
        let open = |v2, v1| Counters::open(cgroup, if is_v2 { v2 } else { v1 });
        Ok(Self {
            is_v2,
            cpu: open("cpu.stat", "cpuacct.stat")?,
            total: open("memory.current", "memory.usage_in_bytes")?,
            memory: open("memory.stat", "memory.stat")?,
            last: Usage::default(),
            repeats_left: 0,
        })
    }

    /// `None` if a counter cannot be read, which is not the same as zero.
    pub fn read(&mut self) -> Option<Usage> {
        let [user, system] = match self.is_v2 {
            true => self.cpu.named(["user_usec", "system_usec"])?.map(Duration::from_micros),
            false => self.cpu.named(["user", "system"])?.map(Usage::from_ticks),
        };
        let total = self.total.parse(|text| text.trim().parse().ok())?;
        let is_at_rest = (self.last.user, self.last.system) == (user, system)
            && self.last.cache_and_total.is_some_and(|(_, before)| before == total);
        if !is_at_rest || self.repeats_left == 0 {
            let [rss, cache] = self.memory.named(if self.is_v2 {
                ["anon", "file"]
            } else {
                ["total_rss", "total_cache"]
            })?;
            self.last = Usage { user, system, rss, cache_and_total: Some((cache, total)) };
            self.repeats_left = IDLE_READINGS;
        }
        self.repeats_left -= 1;
        Some(self.last)
    }
}

/// A file of a cgroup, kept open: finding it costs more than reading it.
pub(super) struct Counters(File);

impl Counters {
    pub fn open(cgroup: &Cgroup, name: &str) -> io::Result<Self> {
        File::open(cgroup.file(name)).map(Self)
    }

    /// The values on these lines of a `name value` file.
    pub fn named<const N: usize>(&self, names: [&str; N]) -> Option<[u64; N]> {
        self.parse(|text| {
            let value = |name| text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
            names
                .into_iter()
                .map(|name| value(name)?.parse().ok())
                .collect::<Option<Vec<_>>>()?
                .try_into()
                .ok()
        })
    }

    fn parse<T>(&self, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        let mut page = [0; 4096];
        let length = self.0.read_at(&mut page, 0).ok()?;
        parse(str::from_utf8(&page[..length]).ok()?)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn memory_is_read_again_at_any_change_and_now_and_then_at_rest() {
        let scope = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(scope.path().join(name), text).unwrap();
        let set_rss = |rss: u64| write("memory.stat", &format!("anon_thp 0\nanon {rss}\nfile 2\n"));
        write("cpu.stat", "user_usec 1\nsystem_usec 1\n");
        write("memory.current", "9\n");
        set_rss(1);
        let mut meter = Meter::open(&Cgroup::V2(scope.path().into())).unwrap();
        let mut rss = || meter.read().map(|usage| usage.rss);
        assert_eq!(rss(), Some(1));

        set_rss(2);
        write("memory.current", "10\n");
        assert_eq!(rss(), Some(2));
        set_rss(3);
        write("cpu.stat", "user_usec 2\nsystem_usec 1\n");
        assert_eq!(rss(), Some(3));
        set_rss(4);
        assert_eq!((1..=IDLE_READINGS).find(|_| rss() == Some(4)), Some(IDLE_READINGS));
        write("memory.current", "");
        assert_eq!(rss(), None);
    }
}
