//! The life of one task's token, the same for a process, a proxy and a task that a companion serves.
//!
//! [`Machine`] decides and does no I/O. [`Lease`] carries its decisions out, against Consul and a
//! [`Holder`], which is all that differs between the kinds of task.

mod lease;
mod ledger;
mod machine;
#[cfg(test)]
mod simulation;
mod trouble;

pub use lease::{Holder, Lease, Shared};
pub use ledger::{Ledger, Policy, Reason, Stage};
pub use machine::{Command, Machine};
pub use trouble::Report;
