//! Whom a task runs as.
//!
//! A task whose job names no user gets a dynamic one. In a sandbox the tasks of a group share it, from one
//! deployment to the next, since there it is the mounts and not the id that keep them apart.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::data_owners;
use super::isolation::Isolation;
use super::leases::{GroupKey, Leases};
use super::volume::Volume;
use crate::config::PluginOptions;

/// Nomad's `exec` driver runs tasks as this user, so it owns the data that they left.
pub(super) const NOBODY: u32 = 65534;
/// `transparent_proxy` exempts this user's traffic from its redirect, so a job may name it on any node.
const PROXY_UID: u32 = 101;
/// Those of Nomad's own dynamic users, which `exec2` and release 0.1 ran tasks as.
const NOMADS_IDS: Range<u32> = 80_000..90_000;
/// Above the usual timeouts of LDAP and SSSD.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// We chose it, and not the job.
    pub is_dynamic: bool,
}

pub struct UserRequest<'a> {
    /// The job's `user`, which may be empty.
    pub name: &'a str,
    /// From [`User::look_up`].
    pub account: Option<User>,
    pub task_dir: &'a Path,
    pub group: GroupKey,
    pub volumes: &'a [Volume],
}

pub struct Users {
    leases: Mutex<Leases>,
}

impl Users {
    pub fn open(dir: PathBuf) -> Result<Self> {
        Ok(Self { leases: Mutex::new(Leases::open(dir)?) })
    }

    /// Blocks. With the user comes advice for the job's author, if the choice was not clear.
    pub fn resolve(&self, request: UserRequest, grants: &PluginOptions) -> Result<(User, Option<String>)> {
        let asked = request.name.trim();
        if let Some(account) = &request.account {
            account.check_possible()?;
        }
        if let Some(agent) = User::of_agent_without_root() {
            return Ok((agent, None));
        }
        let (user, advice) = match request.account {
            Some(account) => (account, None),
            None => {
                let volume_owners = volume_owners(&request, grants);
                let id = if volume_owners.is_empty() {
                    self.lease(&request, &self.sticky_owners(&request, grants), grants)?
                } else {
                    self.lease(&request, &volume_owners, grants)?
                };
                (dynamic(id), advise(id, &volume_owners))
            }
        };
        if asked.is_empty() {
            return Ok((user, advice));
        }
        user.check_granted(asked, grants)?;
        Ok((user, None))
    }

    /// A sticky disk may come from another driver or node. Keeping its user also keeps that user's name,
    /// which PostgreSQL, for one, has stored.
    fn sticky_owners(&self, request: &UserRequest, grants: &PluginOptions) -> Vec<u32> {
        let Ok(alloc_dir) = request.task_dir.with_file_name("alloc").canonicalize() else {
            return Vec::new();
        };
        let mut owners = data_owners::find(&[alloc_dir.join("data")], |id| may_take_up(id, grants));
        // A template can put a file of any owner there, so the file alone proves nothing.
        let leases = self.leases.lock();
        owners.retain(|id| *id == NOBODY || leases.can_inherit(*id, request.group));
        owners
    }

    /// `owners` are those of the data that the task will find.
    fn lease(&self, request: &UserRequest, owners: &[u32], grants: &PluginOptions) -> Result<u32> {
        let mut leases = self.leases.lock();
        if let Some(id) = leases.id_of(request.task_dir) {
            return Ok(id);
        }
        // Without a sandbox, only an id of its own keeps a task out of its siblings' secrets.
        let group = if Isolation::of(grants) == Isolation::Full { Some(request.group) } else { None };
        let id = choose(&leases, request, group, owners, grants)
            .context("every id of the plugin's dynamic_uids is taken; widen it, or run `nomad system gc`")?;
        leases.add(id, group, request.task_dir)?;
        Ok(id)
    }

    /// The dynamic ids of the other tasks in the same allocation.
    pub fn sibling_ids(&self, task_dir: &Path) -> Vec<u32> {
        self.leases.lock().sibling_ids(task_dir)
    }

    /// Frees the ids of tasks whose directories Nomad has removed.
    pub fn collect(&self) {
        self.leases.lock().collect();
    }

    /// Records the ids again, after the state directory was deleted.
    pub fn store_again(&self) {
        self.leases.lock().store_again();
    }
}

fn choose(
    leases: &Leases,
    request: &UserRequest,
    group: Option<GroupKey>,
    owners: &[u32],
    grants: &PluginOptions,
) -> Option<u32> {
    // A job can spell any id, so it gets another group's only if they share a volume.
    if let Some(id) = nomads_id(request.name.trim())
        && is_dynamic_id(id, grants)
        && (owners.contains(&id) || leases.is_free(id, group))
    {
        return Some(id);
    }
    let siblings = if group.is_some() { leases.sibling_ids(request.task_dir) } else { Vec::new() };
    let pool = pool(request.group, grants);
    let mut own_ids = siblings.iter().copied().chain(pool.clone().take(1));
    if let Some(id) = own_ids.find(|id| owners.contains(id)) {
        return Some(id);
    }
    match owners.first().or(siblings.last()) {
        Some(id) => Some(*id),
        None => pool.clone().find(|id| leases.is_free(*id, group)),
    }
}

/// All of `dynamic_uids`, starting at an id that depends on the group alone.
fn pool(GroupKey(key): GroupKey, grants: &PluginOptions) -> impl Iterator<Item = u32> + Clone {
    let ranges = &grants.dynamic_uids.0;
    let size: u64 = ranges.iter().map(|range| u64::from(range.end() - range.start()) + 1).sum();
    let start = (key % size.max(1)) as usize;
    let ids = ranges.iter().cloned().flatten();
    ids.clone().skip(start).chain(ids.take(start))
}

fn volume_owners(request: &UserRequest, grants: &PluginOptions) -> Vec<u32> {
    let writable = request.volumes.iter().filter(|volume| volume.is_writable);
    let volumes: Vec<_> = writable.filter_map(|volume| volume.host_path.canonicalize().ok()).collect();
    data_owners::find(&volumes, |id| may_take_up(id, grants))
}

/// Whether a task may run as this owner of its data. It never runs as an account that the operator made.
fn may_take_up(id: u32, grants: &PluginOptions) -> bool {
    let is_denied = grants.denied_host_uids.contains(id) || grants.denied_host_gids.contains(id);
    Isolation::of(grants) == Isolation::Full && !is_denied && (id == NOBODY || is_dynamic_id(id, grants))
}

fn advise(id: u32, owners: &[u32]) -> Option<String> {
    let other = dynamic(*owners.iter().find(|owner| **owner != id)?).name;
    Some(format!(
        "This task runs as {}, but some files on its volumes belong to {other}. If those are its data, set user = {other:?}",
        dynamic(id).name
    ))
}

pub(super) fn is_dynamic_id(id: u32, grants: &PluginOptions) -> bool {
    id != 0 && (NOMADS_IDS.contains(&id) || grants.dynamic_uids.contains(id))
}

fn dynamic(id: u32) -> User {
    let name = if id == NOBODY { "nobody".into() } else { format!("nomad-{id}") };
    User { name, uid: id, gid: id, groups: vec![id], is_dynamic: true }
}

fn nomads_id(name: &str) -> Option<u32> {
    name.strip_prefix("nomad-")?.parse().ok()
}

impl User {
    pub fn root() -> Self {
        Self { name: "root".into(), uid: 0, gid: 0, groups: vec![0], is_dynamic: false }
    }

    /// An agent that is not root runs every task as itself.
    pub fn of_agent_without_root() -> Option<Self> {
        if geteuid().is_root() {
            return None;
        }
        let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
        let name = std::env::var("USER").unwrap_or_else(|_| uid.to_string());
        Some(Self { name, uid, gid, groups: Vec::new(), is_dynamic: false })
    }

    pub fn check_possible(&self) -> Result<()> {
        ensure!(
            geteuid().is_root() || geteuid().as_raw() == self.uid,
            "an agent that is not root cannot run a task as {:?}; remove the task's user",
            self.name
        );
        Ok(())
    }

    /// Whether the operator lets a job name this user.
    pub fn check_granted(&self, asked: &str, grants: &PluginOptions) -> Result<()> {
        ensure!(
            grants.allow_root || (self.uid != 0 && !self.groups.contains(&0)),
            "user {asked:?} is root or in its group: remove the task's user, or set the plugin's allow_root = true"
        );
        ensure!(
            !grants.denied_host_uids.contains(self.uid),
            "user {asked:?} is in the plugin's denied_host_uids; choose another"
        );
        let is_denied = self.groups.iter().any(|gid| grants.denied_host_gids.contains(*gid));
        ensure!(
            !is_denied,
            "a group of user {asked:?} is in the plugin's denied_host_gids; choose another user"
        );
        Ok(())
    }

    /// The host's account of this name. `None` if the task is to get a dynamic user.
    pub async fn look_up(name: &str) -> Result<Option<Self>> {
        let name = name.trim();
        if name.is_empty() || nomads_id(name).is_some() {
            return Ok(None);
        }
        let both = async { tokio::try_join!(ask_id("-u", name), ask_id("-G", name)) };
        let answers = tokio::time::timeout(LOOK_UP_TIMEOUT, both).await.with_context(|| {
            format!(
                "the look-up of user {name:?} took over {LOOK_UP_TIMEOUT:?}; check this node's LDAP or SSSD"
            )
        })?;
        if answers.is_err() && name.parse() == Ok(PROXY_UID) {
            let (uid, gid) = (PROXY_UID, NOBODY);
            return Ok(Some(Self { name: name.to_owned(), uid, gid, groups: vec![gid], is_dynamic: false }));
        }
        let (uids, groups) = answers?;
        let (uid, gid) = uids.first().zip(groups.first()).context("`id` printed nothing")?;
        Ok(Some(Self { name: name.to_owned(), uid: *uid, gid: *gid, groups, is_dynamic: false }))
    }
}

/// Asks `id`, because a statically linked program cannot load the host's LDAP or SSSD modules.
async fn ask_id(flag: &str, name: &str) -> Result<Vec<u32>> {
    let mut id = Command::new("id");
    id.args([flag, "--", name]).stdin(Stdio::null()).kill_on_drop(true);
    let output = id.output().await.context("cannot run `id`")?;
    ensure!(output.status.success(), "this node has no user {name:?}; create it, or remove the task's user");
    String::from_utf8_lossy(&output.stdout).split_whitespace().map(|id| Ok(id.parse()?)).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::symlink;

    use serde_json::json;

    use super::*;
    use crate::config::Value;

    fn grants(ids: &str) -> PluginOptions {
        PluginOptions::decode(&json!({"dynamic_uids": ids})).unwrap()
    }

    fn request<'a>(name: &'a str, task_dir: &'a Path, job: &str) -> UserRequest<'a> {
        UserRequest { name, account: None, task_dir, group: GroupKey::new("default", job, "g"), volumes: &[] }
    }

    /// For a task of job `a`, while job `b` has 70000 and a task of release 0.1 has 80000.
    fn choice(name: &str, owners: &[u32], ids: &str) -> Option<u32> {
        let state = tempfile::tempdir().unwrap();
        symlink("/allocs/1/t", state.path().join("80000")).unwrap();
        let other_group = Some(GroupKey::new("default", "b", "g"));
        Leases::open(state.path().into()).unwrap().add(70000, other_group, "/allocs/2/t".as_ref()).unwrap();
        let request = request(name, "/allocs/3/t".as_ref(), "a");
        choose(
            &Leases::open(state.path().into()).unwrap(),
            &request,
            Some(request.group),
            owners,
            &grants(ids),
        )
    }

    #[test]
    fn an_id_stays_with_a_task_until_its_directory_is_gone() {
        let (state, scratch) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let [a, b] = ["1/t", "2/t"].map(|name| scratch.path().join(name));
        fs::create_dir_all(&a).unwrap();
        let grants = grants("70000");
        Users::open(state.path().into()).unwrap().lease(&request("", &a, "a"), &[], &grants).unwrap();

        let users = Users::open(state.path().into()).unwrap();
        assert_eq!(users.lease(&request("nomad-80000", &a, "a"), &[], &grants).unwrap(), 70000);
        assert!(users.lease(&request("", &b, "b"), &[], &grants).is_err());
        fs::remove_dir(a).unwrap();
        users.collect();
        assert_eq!(users.lease(&request("", &b, "b"), &[], &grants).unwrap(), 70000);
    }

    #[test]
    fn a_job_gets_anothers_id_only_with_its_data() {
        assert_eq!(choice("", &[], "70000"), None);
        for taken in [70000, 80000] {
            let name = format!("nomad-{taken}");
            assert_eq!(choice(&name, &[], "70000-70001"), Some(70001));
            assert_eq!(choice(&name, &[80001, taken], "70000-70001"), Some(taken));
        }
        assert_eq!(choice("nomad-1000", &[], "70001"), Some(70001));
    }

    #[test]
    fn a_groups_own_data_counts_before_older_data() {
        assert_eq!(choice("", &[80001, 70001], "70001"), Some(70001));
        assert_eq!(choice("", &[80001, 80002], "70001"), Some(80001));
    }

    #[test]
    fn a_groups_id_is_the_same_in_every_release_and_for_every_dispatch() {
        for job in ["db", "db/periodic-1700000000", "db/dispatch-1700000000-3f2a9c1e"] {
            assert_eq!(pool(GroupKey::new("default", job, "g"), &grants("90000-99999")).next(), Some(96189));
        }
    }

    #[test]
    fn without_a_sandbox_siblings_share_no_id() {
        let state = tempfile::tempdir().unwrap();
        let users = Users::open(state.path().into()).unwrap();
        let grants = PluginOptions::decode(&json!({"sandbox": false})).unwrap();
        let lease = |dir: &str| users.lease(&request("", dir.as_ref(), "a"), &[], &grants).unwrap();
        assert_ne!(lease("/allocs/1/a"), lease("/allocs/1/b"));
    }
}
