//! What confines a task: its user, its view of the file system, Landlock, namespaces and cgroups.
//!
//! The plugin checks a job's wishes against the operator's grants and makes a [`Plan`]. The
//! supervisor applies it in a fixed order, and any step that fails, fails the start.

mod cgroup;
mod landlock;
mod meter;
mod mounts;
mod plan;
mod recipe;
mod user;
mod view;

pub use cgroup::{Cgroup, Limits};
pub use meter::{Meter, Usage};
pub use mounts::EmptyMountNs;
pub use plan::{Isolation, Plan, SandboxRequest};
pub use recipe::Sandbox;
pub use user::{User, Users};
pub use view::{Dns, Volume};
