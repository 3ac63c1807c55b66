//! A cgroup's use of CPU and memory, read every second for hundreds of tasks.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Cgroup;

/// A task that has not run has the figures that it had, unless the kernel has reclaimed its memory.
/// So they are read again only this often.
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
    /// Changes whenever the task runs, however briefly.
    pulse: CounterFile,
    cpu: CounterFile,
    total: CounterFile,
    memory: CounterFile,
    last: Option<(u64, Usage)>,
    repeats: u8,
}

impl Meter {
    pub fn open(cgroup: &Cgroup) -> io::Result<Self> {
        let is_v2 = matches!(cgroup, Cgroup::V2(_));
        let open = |v2, v1| CounterFile::open(cgroup, if is_v2 { v2 } else { v1 });
        Ok(Self {
            is_v2,
            pulse: open("cpu.stat", "cpuacct.usage")?,
            cpu: open("cpu.stat", "cpuacct.stat")?,
            total: open("memory.current", "memory.usage_in_bytes")?,
            memory: open("memory.stat", "memory.stat")?,
            last: None,
            repeats: 0,
        })
    }

    /// `None` if a counter cannot be read, which is not the same as zero.
    pub fn read(&mut self) -> Option<Usage> {
        let pulse = self.pulse.first()?;
        self.repeats = (self.repeats + 1) % IDLE_READINGS;
        let unchanged = self.last.filter(|(before, _)| *before == pulse && self.repeats > 0);
        self.last = unchanged.or_else(|| Some((pulse, self.read_all()?)));
        self.last.map(|(_, usage)| usage)
    }

    fn read_all(&self) -> Option<Usage> {
        let ([user, system], [rss, cache]) = match self.is_v2 {
            true => (
                self.cpu.named(["user_usec", "system_usec"])?.map(Duration::from_micros),
                self.memory.named(["anon", "file"])?,
            ),
            false => (
                self.cpu.named(["user", "system"])?.map(Usage::from_ticks),
                self.memory.named(["total_rss", "total_cache"])?,
            ),
        };
        Some(Usage { user, system, rss, cache_and_total: Some((cache, self.total.first()?)) })
    }
}

/// A file of a cgroup, kept open: finding it costs more than reading it.
pub(super) struct CounterFile(File);

impl CounterFile {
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

    fn first(&self) -> Option<u64> {
        self.parse(|text| text.split_whitespace().find_map(|word| word.parse().ok()))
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
    fn memory_is_read_whenever_the_task_has_run_and_now_and_then_at_rest() {
        let scope = tempfile::tempdir().unwrap();
        let write = |name, text: &str| fs::write(scope.path().join(name), text).unwrap();
        let set_rss = |rss: u64| write("memory.stat", &format!("anon_thp 0\nanon {rss}\nfile 2\n"));
        let run_for =
            |time: u64| write("cpu.stat", &format!("usage_usec {time}\nuser_usec 1\nsystem_usec 1\n"));
        write("memory.current", "9\n");
        run_for(2);
        set_rss(1);
        let mut meter = Meter::open(&Cgroup::V2(scope.path().into())).unwrap();
        let mut rss = || meter.read().map(|usage| usage.rss);
        assert_eq!(rss(), Some(1));

        set_rss(2);
        assert_eq!(rss(), Some(1));
        run_for(3);
        assert_eq!(rss(), Some(2));
        set_rss(3);
        assert!((0..IDLE_READINGS).any(|_| rss() == Some(3)));
        run_for(4);
        write("memory.current", "");
        assert_eq!(rss(), None);
    }
}
