//! Landlock rules. A right that the kernel does not know is left out; Landlock itself is required.

use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Result, ensure};
use landlock::{
    ABI, Access as _, AccessFs, BitFlags, PathBeneath, PathFd, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, RulesetStatus, Scope,
};

use super::host_files::COPIES_DIR;
use super::isolation::Isolation;
use super::plan::Plan;
use super::view::TASK_DIR;
use crate::config::Access;
use crate::dir::{Dir, Ownership, open_without_links};

/// Pinned, since each later version brings rights that are denied unless granted.
const RIGHTS_OF: ABI = ABI::V9;

/// The rules for the task's processes. Paths are those inside its root, if it has one.
pub(super) fn file_rules(plan: &Plan) -> Result<RulesetCreated> {
    let view = &plan.view;
    let has_own_root = plan.isolation == Isolation::Full;
    let mut rules = Ruleset::default().handle_access(AccessFs::from_all(RIGHTS_OF))?.create()?;
    if has_own_root {
        for path in [TASK_DIR, "/alloc", "/tmp", "/dev/shm"] {
            allow(&mut rules, PathFd::new(path)?, rights(Access::ALL))?;
        }
        let optional = [
            (view.has_run, "/run", Access::ALL),
            (view.has_var_tmp, "/var/tmp", Access::ALL),
            (view.has_sys, "/sys", Access::READ),
            (!view.host_files.is_empty(), COPIES_DIR, Access::READ),
        ];
        for (is_there, path, access) in optional {
            if is_there {
                allow(&mut rules, PathFd::new(path)?, rights(access))?;
            }
        }
        allow(&mut rules, PathFd::new("/")?, AccessFs::ReadDir.into())?;
        allow(&mut rules, PathFd::new("/dev/pts")?, rights(Access { write: true, ..Access::READ }))?;
    } else {
        allow_own_dir(&mut rules, &view.task_dir, ["local", "tmp"])?;
        allow_own_dir(&mut rules, &view.task_dir.with_file_name("alloc"), ["data", "tmp"])?;
    }
    for grant in &view.grants {
        let file = if has_own_root { open_without_links(&grant.target)? } else { grant.open()? };
        allow(&mut rules, file, rights(grant.access))?;
    }
    for (path, _) in &view.files {
        allow(&mut rules, PathFd::new(path)?, rights(Access::READ))?;
    }
    allow(&mut rules, PathFd::new("/proc")?, rights(Access::READ))?;
    Ok(rules)
}

/// The agent follows links when it writes to `secrets/` and `alloc/logs/`, and no mount can guard those
/// here. So the task may make a link, or remove or rename a directory, only inside `scratch_dirs`.
fn allow_own_dir(rules: &mut RulesetCreated, path: &Path, scratch_dirs: [&str; 2]) -> Result<()> {
    let dir = Dir::open(path)?;
    allow(rules, &dir, rights(Access::ALL) & !(AccessFs::MakeSym | AccessFs::RemoveDir))?;
    for name in scratch_dirs {
        allow(rules, dir.make(name, Ownership::public())?, rights(Access::ALL))?;
    }
    Ok(())
}

fn allow(rules: &mut RulesetCreated, beneath: impl AsFd, rights: BitFlags<AccessFs>) -> Result<()> {
    rules.add_rule(PathBeneath::new(beneath, rights))?;
    Ok(())
}

pub(super) fn enforce(rules: &RulesetCreated) -> Result<()> {
    let status = rules.try_clone()?.restrict_self()?;
    ensure!(status.ruleset != RulesetStatus::NotEnforced, "the kernel did not enforce Landlock");
    Ok(())
}

/// Keeps signals and abstract sockets within the task, where the kernel can. It is applied to the
/// supervisor, so that a command run by `nomad alloc exec` is on the inside too.
pub(super) fn scope_self(plan: &Plan) -> Result<()> {
    let mut scopes = BitFlags::from(Scope::Signal);
    // A group's own network has no socket but those of its tasks.
    scopes.set(Scope::AbstractUnixSocket, plan.network.is_none());
    // Some kernels deny moves between directories in any layer that does not allow them.
    let rules = Ruleset::default().scope(scopes)?.handle_access(AccessFs::Refer)?.create()?;
    rules.add_rule(PathBeneath::new(PathFd::new("/")?, AccessFs::Refer))?.restrict_self()?;
    Ok(())
}

fn rights(Access { read, write, execute, create }: Access) -> BitFlags<AccessFs> {
    use AccessFs::*;
    let by_letter = [
        (read, ReadFile | ReadDir),
        (write, WriteFile | Truncate | IoctlDev | ResolveUnix),
        (execute, Execute | ReadFile),
        (create, MakeReg | MakeDir | MakeSym | MakeFifo | MakeSock | RemoveFile | RemoveDir | Refer),
    ];
    by_letter.into_iter().filter(|(is_given, _)| *is_given).flat_map(|(_, rights)| rights).collect()
}
