//! A cgroup's use of CPU and memory, read every second for hundreds of tasks.

use std::io;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use super::counter_file::CounterFile;

/// A task that has not run has the figures that it had, unless the kernel has reclaimed its memory.
/// That shows in its total, which is looked at only this often.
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
        let open = |v2, v1| CounterFile::open(&cgroup.file(if is_v2 { v2 } else { v1 }));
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
        if let Some((last_pulse, usage)) = self.last
            && pulse == last_pulse
            && (self.repeats > 0 || self.total.first() == usage.cache_and_total.map(|(_, total)| total))
        {
            return Some(usage);
        }
        let usage = self.read_all();
        self.last = usage.map(|usage| (pulse, usage));
        usage
    }

    fn read_all(&self) -> Option<Usage> {
        let [user, system] = if self.is_v2 {
            self.cpu.named(["user_usec", "system_usec"])?.map(Duration::from_micros)
        } else {
            self.cpu.named(["user", "system"])?.map(Usage::from_ticks)
        };
        let memory_names = if self.is_v2 { ["anon", "file"] } else { ["total_rss", "total_cache"] };
        let [rss, cache] = self.memory.named(memory_names)?;
        Some(Usage { user, system, rss, cache_and_total: Some((cache, self.total.first()?)) })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn memory_is_read_whenever_the_task_has_run_or_some_of_it_was_reclaimed() {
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
        set_rss(0);
        write("memory.current", "7\n");
        assert!((0..IDLE_READINGS).any(|_| rss() == Some(0)));
        run_for(4);
        write("memory.current", "");
        assert_eq!(rss(), None);
    }
}
