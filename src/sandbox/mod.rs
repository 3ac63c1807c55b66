//! What confines a task: its user, its view of the file system, Landlock, namespaces and cgroups.
//!
//! The daemon checks a job's request against the operator's grants and makes a [`Plan`]. The
//! supervisor applies it in a fixed order, and any step that fails, fails the start.

mod cgroup;
mod counter_file;
mod data_owners;
mod dns;
mod handover;
mod host_files;
mod isolation;
mod landlock;
mod leases;
mod link_guard;
mod meter;
mod mount_point;
mod mount_tree;
mod mounts;
mod plan;
mod program;
mod recipe;
mod request;
mod shm;
mod task_links;
mod user;
mod view;
mod volume;

pub use cgroup::{Cgroup, Limits};
pub use dns::Dns;
pub use handover::hand_over;
pub use host_files::host_file_stamps;
pub use isolation::Isolation;
pub use leases::GroupKey;
pub use meter::{Meter, Usage};
pub use mounts::EmptyMountNs;
pub use plan::{Plan, check_grants};
pub use program::find_on_path;
pub use recipe::Sandbox;
pub use request::SandboxRequest;
pub use user::{User, UserRequest, Users};
pub use view::{check_unveil, hidden_dirs};
pub use volume::Volume;
