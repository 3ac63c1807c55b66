//! A task's cgroup, on version 1 or 2. Nomad makes and removes it; we set its limits, fill it
//! and empty it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

use super::counter_file::CounterFile;

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cgroup {
    V2(PathBuf),
    /// `name` is the same under each controller but cpuset, where tasks without `cores` share one.
    V1 {
        root: PathBuf,
        name: PathBuf,
        cpuset: PathBuf,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Limits {
    pub memory_mb: i64,
    /// -1 for no limit. It counts only if it is above `memory_mb`.
    pub memory_max_mb: i64,
    pub cpu_shares: i64,
    /// Empty unless the task has `cores`.
    pub cpus: String,
}

impl Limits {
    /// The hard limit and the soft one.
    fn memory_bytes(&self) -> (Option<i64>, Option<i64>) {
        let memory = self.memory_mb.saturating_mul(1 << 20);
        let memory_max = self.memory_max_mb.saturating_mul(1 << 20);
        if memory_max < 0 {
            (None, Some(memory))
        } else if memory_max > memory {
            (Some(memory_max), Some(memory))
        } else {
            // Nomad 1.8.3 to 2.0.3 add the size of `secrets/` even to a `memory_max` that is not set, and
            // so send a few megabytes. A task always gets the memory that it reserved.
            (Some(memory), None)
        }
    }
}

/// The weight that Nomad's own drivers give from 1.11.1. On logarithmic scales it is the parabola that
/// maps the least, the default and the most shares (2, 1024, 262144) to those weights (1, 100, 10000).
fn cpu_weight(shares: i64) -> u64 {
    let log = (shares as f64).log2();
    10f64.powf((log - 1.0) * (log + 126.0) / 612.0).ceil() as u64
}

impl Cgroup {
    pub fn version() -> Option<&'static str> {
        let has = |file: &str| Path::new(ROOT).join(file).exists();
        if has("cgroup.controllers") {
            Some("v2")
        } else if has("memory/tasks") {
            Some("v1")
        } else {
            None
        }
    }

    /// `cpuset` is the path that Nomad sends, whether or not it could make the cgroup.
    pub fn find(cpuset: &Path, alloc_id: &str, task: &str) -> Option<Self> {
        if cpuset.join("memory.max").exists() {
            return Some(Self::V2(cpuset.into()));
        }
        let root = cpuset.ancestors().find(|dir| dir.ends_with("cpuset"))?.parent()?;
        let parent = cpuset.strip_prefix(root.join("cpuset")).ok()?.components().next()?;
        let name = Path::new(&parent).join(format!("{alloc_id}.{task}"));
        let cgroup = Self::V1 { root: root.into(), name, cpuset: cpuset.into() };
        cgroup.dir("memory").exists().then_some(cgroup)
    }

    fn dir(&self, controller: &str) -> PathBuf {
        match self {
            Self::V2(dir) => dir.clone(),
            Self::V1 { cpuset, .. } if controller == "cpuset" => cpuset.clone(),
            Self::V1 { root, name, .. } => root.join(controller).join(name),
        }
    }

    /// A file's name begins with its controller's.
    pub(super) fn file(&self, name: &str) -> PathBuf {
        self.dir(name.split('.').next().unwrap_or(name)).join(name)
    }

    fn write(&self, name: &str, value: impl ToString) -> Result<()> {
        let path = self.file(name);
        fs::write(&path, value.to_string()).with_context(|| format!("cannot write {path:?}"))
    }

    pub fn limit(&self, limits: &Limits) -> Result<()> {
        let (hard, soft) = limits.memory_bytes();
        let shares = limits.cpu_shares.clamp(2, 262_144);
        // With swap, a task over its limit would crawl and not be killed. A kernel may have no such file.
        if let Self::V2(_) = self {
            self.write("memory.max", hard.map_or("max".into(), |bytes| bytes.to_string()))?;
            self.write("memory.low", soft.unwrap_or(0))?;
            self.write("cpu.weight", cpu_weight(shares))?;
            let _ = self.write("memory.swap.max", 0);
        } else {
            self.write("memory.limit_in_bytes", hard.unwrap_or(-1))?;
            if let Some(bytes) = soft {
                // Linux is retiring this file, and it only guides reclaim, so the task starts without it.
                let _ = self.write("memory.soft_limit_in_bytes", bytes);
            }
            self.write("cpu.shares", shares)?;
            let _ = self.write("memory.swappiness", 0);
            // Where cpuacct is not mounted together with cpu, Nomad makes no directory in it.
            let _ = fs::create_dir_all(self.dir("cpuacct"));
        }
        let is_reserved =
            self.dir("cpuset").parent().is_some_and(|dir| dir.file_stem() == Some("reserve".as_ref()));
        if is_reserved && !limits.cpus.is_empty() {
            self.write("cpuset.cpus", &limits.cpus)?;
        }
        Ok(())
    }

    /// The files that a single-threaded process writes "0" to, to join.
    pub(super) fn entries(&self) -> Vec<PathBuf> {
        match self {
            Self::V2(dir) => vec![dir.join("cgroup.procs")],
            // Moving a thread spares the system-wide lock that `cgroup.procs` takes.
            Self::V1 { .. } => {
                let mut controllers = vec!["freezer", "cpu", "memory", "cpuset"];
                if self.dir("cpuacct").exists() {
                    controllers.push("cpuacct");
                }
                controllers.into_iter().map(|controller| self.dir(controller).join("tasks")).collect()
            }
        }
    }

    pub(super) fn oom_counter(&self) -> std::io::Result<CounterFile> {
        let name = match self {
            Self::V2(_) => "memory.events",
            Self::V1 { .. } => "memory.oom_control",
        };
        CounterFile::open(&self.file(name))
    }

    /// Kills whatever is still inside, as after the death of a supervisor that had no PID namespace.
    pub fn empty(&self) -> Result<()> {
        for _ in 0..500 {
            if self.members()?.is_empty() {
                return Ok(());
            }
            // A frozen process can neither fork nor exit and leave its id to a bystander.
            self.set_frozen(true)?;
            let killed = self.kill_members();
            self.set_frozen(false)?;
            killed?;
            std::thread::sleep(Duration::from_millis(10));
        }
        bail!("processes in {:?} outlive SIGKILL; look for a hung file system", self.dir("freezer"))
    }

    fn members(&self) -> Result<Vec<Pid>> {
        let list = match fs::read_to_string(self.dir("freezer").join("cgroup.procs")) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            read => read?,
        };
        // A process outside our PID namespace is listed as 0, which `from_raw` leaves out.
        Ok(list.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)).collect())
    }

    fn kill_members(&self) -> Result<()> {
        for pid in self.members()? {
            let _ = kill_process(pid, Signal::KILL);
        }
        Ok(())
    }

    fn set_frozen(&self, is_frozen: bool) -> Result<()> {
        match self {
            Self::V2(_) => self.write("cgroup.freeze", u8::from(is_frozen)),
            Self::V1 { .. } => self.write("freezer.state", if is_frozen { "FROZEN" } else { "THAWED" }),
        }
    }

    /// Removes the one directory that Nomad does not know of.
    pub fn tidy(&self) {
        if matches!(self, Self::V1 { .. }) && !self.dir("cpuacct").join("cpu.shares").exists() {
            let _ = fs::remove_dir(self.dir("cpuacct"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_weights_are_those_of_nomads_drivers() {
        assert_eq!([2, 100, 500, 1024, 2000, 262_144].map(cpu_weight), [1, 17, 58, 100, 170, 10_000]);
    }

    #[test]
    fn a_memory_max_below_memory_is_ignored() {
        let limits = Limits { memory_mb: 512, memory_max_mb: 4, ..Limits::default() };
        assert_eq!(limits.memory_bytes(), (Some(512 << 20), None));
    }

    #[test]
    fn memory_max_makes_memory_the_soft_limit() {
        let scope = tempfile::tempdir().unwrap();
        fs::write(scope.path().join("memory.max"), "").unwrap();
        let cgroup = Cgroup::find(scope.path(), "alloc", "web").unwrap();
        for (memory_max_mb, max, low) in
            [(0, "1048576", "0"), (2, "2097152", "1048576"), (-1, "max", "1048576")]
        {
            cgroup.limit(&Limits { memory_mb: 1, memory_max_mb, ..Limits::default() }).unwrap();
            assert_eq!(
                ["memory.max", "memory.low"].map(|name| fs::read_to_string(cgroup.file(name)).unwrap()),
                [max, low]
            );
        }
    }
}
