//! The process that owns a state directory's tasks and tokens. The plugin starts it, and it outlives the
//! agent. It serves Nomad's driver API to the plugin, and the operator's commands.

mod control;
mod convert;
mod driver;
mod exec;
mod fingerprint;
mod lifecycle;
mod multiplex;
mod parts;
pub(crate) mod protocol;
mod rotate;
mod scrape;
mod session;
mod stats;
mod status;
mod trial;
mod upgrade;

pub use lifecycle::run;

pub(crate) use control::{ask_end_allocations, ask_rotate, ask_status, ask_trial};
pub(crate) use convert::{schema, start_status};
pub(crate) use rotate::Rotated;
pub(crate) use status::NodeStatus;
pub(crate) use trial::{Trial, check_options, parse_options, vet};

/// The first argument of a daemon.
pub const MODE: &str = "daemon";
