//! The levels of confinement, and what each gives on this kernel.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::cgroup::Cgroup;
use crate::config::PluginOptions;
use crate::sys;

/// How much this agent confines its tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Isolation {
    /// A root of its own, PID and IPC namespaces, and Landlock.
    Full,
    /// All that an agent that is not root can do.
    Landlock,
    Off,
}

impl Isolation {
    pub fn of(options: &PluginOptions) -> Self {
        if !options.sandbox {
            Self::Off
        } else if rustix::process::geteuid().is_root() {
            Self::Full
        } else {
            Self::Landlock
        }
    }

    /// Fails if this kernel cannot give it.
    pub fn check(self) -> Result<()> {
        ensure!(
            self == Self::Off || sys::landlock_abi().is_some(),
            "the sandbox needs Landlock: boot Linux 5.13 or later with landlock in its lsm= list, or set the plugin's \
             sandbox = false"
        );
        Ok(())
    }

    /// What a task is kept from on this node, in words for the operator.
    pub fn enforced(self) -> Vec<&'static str> {
        if self.check().is_err() {
            return Vec::new();
        }
        let abi = sys::landlock_abi().unwrap_or(0);
        let is_root = rustix::process::geteuid().is_root();
        let is_full = self == Self::Full;
        let from_abi = |needed| self != Self::Off && (is_full || abi >= needed);
        let protections = [
            ("user", is_root),
            ("files", from_abi(1)),
            ("signals", from_abi(6)),
            ("sockets", from_abi(9)),
            ("pid", is_full),
            ("ipc", is_full),
            ("limits", is_root && Cgroup::version().is_some()),
        ];
        protections.into_iter().filter(|(_, holds)| *holds).map(|(name, _)| name).collect()
    }
}
