//! Between the types that tasks work with and those that are stored.

use crate::config::Signal;
use crate::sandbox::Cgroup;
use crate::state::{CgroupRecord, StopRecord};
use crate::supervisor::KillPolicy;

impl From<Cgroup> for CgroupRecord {
    fn from(cgroup: Cgroup) -> Self {
        match cgroup {
            Cgroup::V2(dir) => Self::V2(dir),
            Cgroup::V1 { root, name, cpuset } => Self::V1 { root, name, cpuset },
        }
    }
}

impl From<CgroupRecord> for Cgroup {
    fn from(record: CgroupRecord) -> Self {
        match record {
            CgroupRecord::V2(dir) => Self::V2(dir),
            CgroupRecord::V1 { root, name, cpuset } => Self::V1 { root, name, cpuset },
        }
    }
}

impl From<KillPolicy> for StopRecord {
    fn from(KillPolicy { signal, timeout }: KillPolicy) -> Self {
        Self { signal: signal.into(), timeout }
    }
}

impl TryFrom<&StopRecord> for KillPolicy {
    type Error = anyhow::Error;

    fn try_from(record: &StopRecord) -> anyhow::Result<Self> {
        Ok(Self { signal: record.signal.parse::<Signal>()?, timeout: record.timeout })
    }
}
