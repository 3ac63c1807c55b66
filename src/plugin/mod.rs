//! The process that Nomad launches. It does go-plugin's handshake, sees to it that a daemon runs, and
//! forwards the driver's calls and the daemon's log.
//!
//! It stays up through upgrades, since Nomad kills a task whose signal meets a plugin that is gone. So it
//! is thin, and passes messages on without decoding them. It ends with its agent.

mod base;
mod forward;
mod launcher;
mod multiplex;
mod serve;
mod session;

pub use serve::{is_launched_by_nomad, run};
