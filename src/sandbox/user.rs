//! Whom a task runs as.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::{getegid, geteuid};
use serde::{Deserialize, Serialize};
use tokio::process::Command;

use crate::config::PluginOptions;

/// Above the usual timeouts of LDAP and SSSD.
const LOOK_UP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct User {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    /// The host has no account for it.
    pub is_dynamic: bool,
}

/// Which dynamic id belongs to which task. An id stays with a task's directory for as long as that
/// exists, since its files do, and so a restart finds them its own.
pub struct Users {
    dir: PathBuf,
    owners: Mutex<HashMap<PathBuf, u32>>,
}

impl Users {
    pub fn open(dir: PathBuf) -> Result<Self> {
        let owner = |entry: fs::DirEntry| {
            Some((fs::read_link(entry.path()).ok()?, entry.file_name().to_str()?.parse().ok()?))
        };
        let owners = Mutex::new(fs::read_dir(&dir)?.flatten().filter_map(owner).collect());
        Ok(Self { dir, owners })
    }

    /// `asked` is the job's `user`, or one that Nomad made up, or empty. `account` is from [`User::look_up`].
    pub fn resolve(
        &self,
        asked: &str,
        account: Option<User>,
        task_dir: &Path,
        grants: &PluginOptions,
    ) -> Result<User> {
        let asked = asked.trim();
        if !geteuid().is_root() {
            let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
            let is_possible = account.is_none_or(|account| account.uid == uid);
            ensure!(
                is_possible,
                "an agent that is not root cannot run a task as {asked:?}; remove the task's user"
            );
            let name = std::env::var("USER").unwrap_or_else(|_| uid.to_string());
            return Ok(User { name, uid, gid, groups: Vec::new(), is_dynamic: false });
        }
        if asked.is_empty() {
            return Ok(dynamic(self.lease(task_dir, None, grants)?));
        }
        let user = match account {
            Some(account) => account,
            None => {
                // A job can spell such a name too, so only Nomad's usual range is taken at its word.
                let preferred = nomads_id(asked).filter(|id| (80_000..90_000).contains(id));
                dynamic(self.lease(task_dir, preferred, grants)?)
            }
        };
        ensure!(
            grants.allow_root || (user.uid != 0 && !user.groups.contains(&0)),
            "user {asked:?} is root or in its group: remove the task's user, or set the plugin's allow_root = true"
        );
        ensure!(
            !grants.denied_host_uids.contains(user.uid),
            "user {asked:?} is in the plugin's denied_host_uids; choose another"
        );
        let is_denied = user.groups.iter().any(|gid| grants.denied_host_gids.contains(*gid));
        ensure!(
            !is_denied,
            "a group of user {asked:?} is in the plugin's denied_host_gids; choose another user"
        );
        Ok(user)
    }

    fn lease(&self, task_dir: &Path, preferred: Option<u32>, grants: &PluginOptions) -> Result<u32> {
        let mut owners = self.owners.lock();
        if let Some(id) = owners.get(task_dir) {
            return Ok(*id);
        }
        let taken: HashSet<u32> = owners.values().copied().chain([0]).collect();
        let mut pool = preferred.into_iter().chain(grants.dynamic_uids.0.iter().cloned().flatten());
        let id = pool.find(|id| !taken.contains(id));
        let id =
            id.context("every id of the plugin's dynamic_uids is taken; widen it, or run `nomad system gc`")?;
        symlink(task_dir, self.dir.join(id.to_string())).context("cannot record the task's user")?;
        owners.insert(task_dir.to_owned(), id);
        Ok(id)
    }

    /// Frees the ids of tasks whose directories Nomad has removed.
    pub fn collect(&self) {
        self.owners.lock().retain(|task_dir, id| {
            let is_gone = matches!(task_dir.try_exists(), Ok(false));
            !(is_gone && fs::remove_file(self.dir.join(id.to_string())).is_ok())
        });
    }

    /// Records the ids again, after the state directory was deleted.
    pub fn store_again(&self) {
        for (task_dir, id) in self.owners.lock().iter() {
            let _ = symlink(task_dir, self.dir.join(id.to_string()));
        }
    }
}

fn dynamic(id: u32) -> User {
    User { name: format!("nomad-{id}"), uid: id, gid: id, groups: vec![id], is_dynamic: true }
}

fn nomads_id(name: &str) -> Option<u32> {
    name.strip_prefix("nomad-")?.parse().ok()
}

impl User {
    /// The host's account of this name. `None` if the task is to get a dynamic user.
    pub async fn look_up(name: &str) -> Result<Option<Self>> {
        let name = name.trim();
        if name.is_empty() || nomads_id(name).is_some() {
            return Ok(None);
        }
        let both = async { tokio::try_join!(ask_id("-u", name), ask_id("-G", name)) };
        let (uids, groups) = tokio::time::timeout(LOOK_UP_TIMEOUT, both).await.with_context(|| {
            format!(
                "the look-up of user {name:?} took over {LOOK_UP_TIMEOUT:?}; check this node's LDAP or SSSD"
            )
        })??;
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
    use serde_json::json;

    use super::*;
    use crate::config::Value;

    #[test]
    fn an_id_stays_with_a_task_until_its_directory_is_gone() {
        let scratch = tempfile::tempdir().unwrap();
        let [state, a, b, c] = ["state", "a", "b", "c"].map(|name| scratch.path().join(name));
        [&state, &a, &b, &c].into_iter().for_each(|dir| fs::create_dir(dir).unwrap());
        let grants = PluginOptions::decode(&json!({"dynamic_uids": "70000-70001"})).unwrap();
        let first = Users::open(state.clone()).unwrap().lease(&a, None, &grants).unwrap();

        let users = Users::open(state).unwrap();
        assert_eq!(users.lease(&a, Some(80000), &grants).unwrap(), first);
        assert_ne!(users.lease(&b, Some(first), &grants).unwrap(), first);
        assert!(users.lease(&c, None, &grants).is_err());
        fs::remove_dir(a).unwrap();
        users.collect();
        assert_eq!(users.lease(&c, None, &grants).unwrap(), first);
    }
}
