//! A Nomad task driver that gives each task its own Consul token and keeps it working.
//!
//! `docs/architecture.md` says what each module is for, and which may use which.

pub mod cli;
pub mod daemon;
pub mod ipc;
pub mod plugin;
pub mod supervisor;
pub mod sys;

#[cfg(test)]
mod architecture;
mod background;
mod config;
mod consul;
mod credential;
mod delivery;
mod dir;
mod env;
mod fault;
#[cfg(test)]
mod formats;
mod http;
mod log;
mod metrics;
mod nomad;
mod proxy;
mod sandbox;
mod secret;
mod sockets;
mod stamp;
mod state;
mod task;
mod task_dir;
mod time;
mod wire;

/// The name that jobs use.
const DRIVER: &str = "keeper";
const BINARY: &str = "nomad-driver-keeper";

/// Property tests give the same verdict on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
