//! Applying a [`Plan`], in order. The supervisor enters the sandbox once; each process that it
//! forks then gives up the rest of its powers.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use landlock::RulesetCreated;
use nix::sched::{CloneFlags, setns, unshare};
use nix::unistd::{Gid, setgroups, setresgid, setresuid};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::meter::CounterFile;
use super::plan::{Isolation, Plan};
use super::{Cgroup, EmptyMountNs, User, landlock as rules, mounts};

pub struct Sandbox {
    pub user: User,
    pub home: PathBuf,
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

    /// `blank` is looked at only for [`Isolation::Full`].
    pub fn enter(plan: Plan, empty_ns: EmptyMountNs) -> Result<Self> {
        // Host files first, while they can be reached.
        let join =
            |path| File::options().write(true).open(&path).with_context(|| format!("cannot join {path:?}"));
        let cgroup_entries =
            plan.cgroup.iter().flat_map(|cgroup| cgroup.entries()).map(join).collect::<Result<_>>()?;
        let oom_counter = plan.cgroup.as_ref().map(Cgroup::oom_counter).transpose()?;
        if let Some(network) = &plan.network {
            let joined =
                File::open(network).and_then(|namespace| Ok(setns(namespace, CloneFlags::CLONE_NEWNET)?));
            joined.with_context(|| format!("cannot join the group's network at {network:?}"))?;
        }
        if plan.isolation == Isolation::Full {
            unshare(CloneFlags::CLONE_NEWIPC).context("cannot make an IPC namespace")?;
            mounts::enter_new_root(&plan.view, empty_ns)?;
        }
        std::env::set_current_dir(&plan.home)?;

        // Landlock forbids mounting, so it comes last.
        let file_rules = (plan.isolation != Isolation::Off)
            .then(|| rules::scope_self(&plan).and_then(|()| rules::file_rules(&plan)));
        Ok(Self {
            file_rules: file_rules.transpose().context("cannot apply Landlock")?,
            capabilities: CapabilitySet::from_bits_retain(plan.capabilities),
            oom_score_adj: plan.oom_score_adj,
            home: plan.home,
            work_dir: plan.work_dir,
            user: plan.user,
            cgroup_entries,
            oom_counter,
        })
    }

    /// In a forked child, before it closes the supervisor's descriptors.
    pub fn confine(&self) -> Result<()> {
        for mut entry in &self.cgroup_entries {
            entry.write_all(b"0").context("cannot join the task's cgroup")?;
        }
        // The agent's own value, often -1000, is inherited. Only root may go below an inherited one.
        let adjusted = fs::write("/proc/self/oom_score_adj", self.oom_score_adj.to_string());
        if self.oom_score_adj != 0 {
            adjusted.context("cannot set oom_score_adj")?;
        }
        if nix::unistd::geteuid().is_root() && (self.user.uid != 0 || self.file_rules.is_some()) {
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

    fn become_user(&self) -> Result<()> {
        let User { uid, gid, groups, .. } = &self.user;
        let kept = self.capabilities;
        for bit in
            (0..64).map(|bit| CapabilitySet::from_bits_retain(1 << bit)).filter(|bit| !kept.contains(*bit))
        {
            match thread::remove_capability_from_bounding_set(bit) {
                // Past the last one that this kernel has.
                Err(rustix::io::Errno::INVAL) => break,
                removed => removed?,
            }
        }
        thread::set_keep_capabilities(true)?;
        setgroups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        setresgid((*gid).into(), (*gid).into(), (*gid).into())?;
        setresuid((*uid).into(), (*uid).into(), (*uid).into())?;
        // A capability that the agent itself lacks cannot be passed on.
        let kept = kept & thread::capabilities(None)?.permitted;
        thread::set_capabilities(
            None,
            CapabilitySets { effective: kept, permitted: kept, inheritable: kept },
        )?;
        kept.iter().try_for_each(|one| thread::configure_capability_in_ambient_set(one, true))?;
        Ok(thread::set_no_new_privs(true)?)
    }

    /// How many processes the kernel has killed in the task's cgroup for want of memory.
    pub fn oom_kills(&self) -> u64 {
        self.oom_counter.as_ref().and_then(|file| file.named(["oom_kill"])).map_or(0, |[kills]| kills)
    }
}
