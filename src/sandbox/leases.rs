//! Which task has which dynamic id. An id stays with a task's directory for as long as that exists,
//! since its files do, and so a restart finds them its own.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The same on every node and in every release, since a group's id follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupKey(pub(super) u64);

impl GroupKey {
    pub fn new(namespace: &str, job: &str, group: &str) -> Self {
        // Each run of a periodic or parameterized job has an id of its own, but the same data.
        let job = job.split("/periodic-").next().unwrap_or(job);
        let job = job.split("/dispatch-").next().unwrap_or(job);
        // FNV-1a. The standard library's hash may change between versions.
        let mut hash: u64 = 0xcbf2_9ce4_8422_2325;
        for byte in [namespace, job, group].join("\0").bytes() {
            hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
        Self(hash)
    }
}

struct Lease {
    /// `<id>.<group>.<random>`, or `<id>` if the task shares it with no group.
    file_name: String,
    id: u32,
    group: Option<GroupKey>,
    task_dir: PathBuf,
}

pub(super) struct Leases {
    dir: PathBuf,
    all: Vec<Lease>,
}

impl Leases {
    pub fn open(dir: PathBuf) -> Result<Self> {
        let all = fs::read_dir(&dir)?.flatten().filter_map(|entry| read(&entry)).collect();
        Ok(Self { dir, all })
    }

    pub fn id_of(&self, task_dir: &Path) -> Option<u32> {
        self.all.iter().find(|lease| lease.task_dir == task_dir).map(|lease| lease.id)
    }

    /// Those of the other tasks in the same allocation.
    pub fn sibling_ids(&self, task_dir: &Path) -> Vec<u32> {
        let is_sibling =
            |lease: &&Lease| lease.task_dir != task_dir && lease.task_dir.parent() == task_dir.parent();
        self.all.iter().filter(is_sibling).map(|lease| lease.id).collect()
    }

    /// Whether no task outside `group` has it.
    pub fn is_free(&self, id: u32, group: Option<GroupKey>) -> bool {
        let mut holders = self.all.iter().filter(|lease| lease.id == id);
        id != 0 && holders.all(|lease| group.is_some() && lease.group == group)
    }

    /// Like [`Self::is_free`], but a holder does not count if Nomad has moved its sticky disk on.
    pub fn can_inherit(&self, id: u32, group: GroupKey) -> bool {
        let mut holders = self.all.iter().filter(|lease| lease.id == id);
        holders
            .all(|lease| lease.group == Some(group) || !lease.task_dir.with_file_name("alloc/data").exists())
    }

    pub fn add(&mut self, id: u32, group: Option<GroupKey>, task_dir: &Path) -> Result<()> {
        let file_name = match group {
            Some(GroupKey(key)) => format!("{id}.{key:016x}.{:016x}", fastrand::u64(..)),
            None => id.to_string(),
        };
        symlink(task_dir, self.dir.join(&file_name)).context("cannot record the task's user")?;
        self.all.push(Lease { file_name, id, group, task_dir: task_dir.into() });
        Ok(())
    }

    /// Frees the ids of tasks whose directories Nomad has removed.
    pub fn collect(&mut self) {
        self.all.retain(|lease| {
            let is_gone = matches!(lease.task_dir.try_exists(), Ok(false));
            !(is_gone && fs::remove_file(self.dir.join(&lease.file_name)).is_ok())
        });
    }

    pub fn store_again(&self) {
        for lease in &self.all {
            let _ = symlink(&lease.task_dir, self.dir.join(&lease.file_name));
        }
    }
}

fn read(entry: &fs::DirEntry) -> Option<Lease> {
    let file_name = entry.file_name().into_string().ok()?;
    let mut parts = file_name.split('.');
    let id = parts.next()?.parse().ok()?;
    let group = parts.next().and_then(|key| u64::from_str_radix(key, 16).ok()).map(GroupKey);
    Some(Lease { id, group, task_dir: fs::read_link(entry.path()).ok()?, file_name })
}
