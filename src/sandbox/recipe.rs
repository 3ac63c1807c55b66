//! Applying a [`Plan`], in order. The supervisor enters the sandbox once; each process that it
//! forks then gives up the rest of its powers.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use landlock::RulesetCreated;
use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, LinkNameSpaceType, Uid};

use super::cgroup::Cgroup;
use super::counter_file::CounterFile;
use super::isolation::Isolation;
use super::landlock as rules;
use super::mount_tree;
use super::mounts::{self, EmptyMountNs, Root};
use super::plan::Plan;
use super::program::ProgramPaths;
use super::user::User;
use crate::sys;
use crate::time::Moment;

pub struct Sandbox {
    pub user: User,
    pub home: PathBuf,
    pub program_paths: ProgramPaths,
    isolation: Isolation,
    /// A `/proc` that we can write to, even where the task's is read-only.
    proc: OwnedFd,
    /// Empty unless the task has a root of its own.
    root: Root,
    work_dir: PathBuf,
    capabilities: CapabilitySet,
    oom_score_adj: i32,
    cgroup_entries: Vec<File>,
    oom_counter: Option<CounterFile>,
    file_rules: Option<RulesetCreated>,
}

impl Sandbox {
    /// Makes the caller's next child the first process of the task's PID namespace.
    pub fn prepare(plan: &Plan) -> Result<()> {
        if plan.isolation == Isolation::Full {
            unshare(CloneFlags::CLONE_NEWPID)
                .context("cannot make a PID namespace; the agent needs CAP_SYS_ADMIN")?;
        }
        Ok(())
    }

    /// `empty_ns` is looked at only for [`Isolation::Full`].
    pub fn enter(plan: Plan, empty_ns: EmptyMountNs) -> Result<Self> {
        // Host files first, while they can be reached.
        let mut cgroup_entries = Vec::new();
        for path in plan.cgroup.iter().flat_map(Cgroup::entries) {
            let entry = File::options().write(true).open(&path);
            cgroup_entries.push(entry.with_context(|| format!("cannot join {path:?}"))?);
        }
        let oom_counter = plan.cgroup.as_ref().map(Cgroup::oom_counter).transpose()?;
        if let Some(network) = &plan.network {
            join_network(network)
                .with_context(|| format!("cannot join the group's network at {network:?}"))?;
        }
        let mut root = Root::default();
        if plan.isolation == Isolation::Full {
            unshare(CloneFlags::CLONE_NEWIPC).context("cannot make an IPC namespace")?;
            root = mounts::enter_new_root(&plan.view, empty_ns)?;
        }
        let mut proc = OwnedFd::from(File::open("/proc")?);
        let mut uses_landlock = plan.isolation != Isolation::Off;
        // Any rule of Landlock's first version forbids all renames between directories. That breaks
        // ordinary programs, so a task that has a root of its own is confined by its mounts alone.
        if plan.isolation == Isolation::Full && sys::landlock_abi() == Some(1) {
            proc = mount_tree::copy_one(&proc)?;
            mounts::stand_in_for_landlock()?;
            uses_landlock = false;
        }
        std::env::set_current_dir(&plan.home)?;

        // Landlock forbids mounting, so it comes last.
        let mut file_rules = None;
        if uses_landlock {
            rules::scope_self(&plan).context("cannot apply Landlock")?;
            file_rules = Some(rules::file_rules(&plan).context("cannot apply Landlock")?);
        }
        Ok(Self {
            program_paths: plan.view.program_paths(plan.isolation),
            isolation: plan.isolation,
            proc,
            root,
            file_rules,
            capabilities: CapabilitySet::from_bits_retain(plan.capabilities),
            oom_score_adj: plan.oom_score_adj,
            home: plan.home,
            work_dir: plan.work_dir,
            user: plan.user,
            cgroup_entries,
            oom_counter,
        })
    }

    /// Between two runs of the process, drops what a restart by Nomad would drop with the whole sandbox:
    /// `/dev/shm`, `/run`, System V objects and POSIX message queues. They count against the task's memory.
    pub fn reset(&self) -> Result<()> {
        if self.isolation != Isolation::Full {
            return Ok(());
        }
        for dir in &self.root.shm_dirs {
            dir.clear()?;
        }
        // The kernel frees an abandoned IPC namespace some time later, when the new process may already
        // need the memory. This setting frees the shared segments now.
        let _ = self.write_proc("sys/kernel/shm_rmid_forced", 1);
        unshare(CloneFlags::CLONE_NEWIPC).context("cannot make an IPC namespace")
    }

    /// Passes on the host's changes to `resolv.conf` and `hosts`.
    pub fn refresh_host_files(&mut self) {
        if let Some(host_files) = &mut self.root.host_files {
            host_files.refresh(Moment::now());
        }
    }

    /// Repeats that if it failed. Returns when to call this again.
    pub fn retry_host_files(&mut self) -> Option<Duration> {
        self.root.host_files.as_mut()?.retry(Moment::now())
    }

    /// In a forked child, before it closes the supervisor's descriptors.
    pub fn confine(&self) -> Result<()> {
        for mut entry in &self.cgroup_entries {
            entry.write_all(b"0").context("cannot join the task's cgroup")?;
        }
        // The agent's own value, often -1000, is inherited. Only root may go below an inherited one.
        let adjusted = self.write_proc("self/oom_score_adj", self.oom_score_adj);
        if self.oom_score_adj != 0 {
            adjusted.context("cannot set oom_score_adj")?;
        }
        if rustix::process::geteuid().is_root() && (self.user.uid != 0 || self.isolation != Isolation::Off) {
            self.become_user().with_context(|| format!("cannot become user {}", self.user.name))?;
        }
        self.file_rules.as_ref().map_or(Ok(()), rules::enforce)
    }

    /// After the descriptors are closed, or a `work_dir` under `/proc/self/fd` would lead outside.
    pub fn enter_work_dir(&self) -> Result<()> {
        std::env::set_current_dir(&self.work_dir).with_context(|| {
            format!(
                "cannot enter work_dir {:?}; create it, or grant it in the plugin's unveil_paths",
                self.work_dir
            )
        })
    }

    fn write_proc(&self, path: &str, value: i32) -> io::Result<()> {
        let file = rustix::fs::openat(&self.proc, path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
        File::from(file).write_all(value.to_string().as_bytes())
    }

    fn become_user(&self) -> Result<()> {
        let User { uid, gid, groups, .. } = &self.user;
        // To the kernel this id means "no change", which would leave the task running as root.
        ensure!(*uid != u32::MAX && *gid != u32::MAX, "{} is not an id", u32::MAX);
        let kept = self.capabilities;
        for number in 0..64 {
            let bit = CapabilitySet::from_bits_retain(1 << number);
            if kept.contains(bit) {
                continue;
            }
            match thread::remove_capability_from_bounding_set(bit) {
                // Past the last one that this kernel has.
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed?,
            }
        }
        thread::set_keep_capabilities(true)?;
        // The process has one thread, so these change all of it.
        let groups: Vec<_> = groups.iter().copied().map(Gid::from_raw).collect();
        thread::set_thread_groups(&groups)?;
        let gid = Gid::from_raw(*gid);
        thread::set_thread_res_gid(gid, gid, gid)?;
        let uid = Uid::from_raw(*uid);
        thread::set_thread_res_uid(uid, uid, uid)?;
        // A capability that the agent itself lacks cannot be passed on.
        let kept = kept & thread::capabilities(None)?.permitted;
        thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
        )?;
        for capability in kept {
            thread::configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(thread::set_no_new_privs(true)?)
    }

    /// How many processes the kernel has killed in the task's cgroup for want of memory.
    pub fn oom_kills(&self) -> u64 {
        self.oom_counter.as_ref().and_then(|file| file.named(["oom_kill"])).map_or(0, |[kills]| kills)
    }
}

fn join_network(path: &Path) -> Result<()> {
    let namespace = File::open(path)?;
    Ok(thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?)
}
