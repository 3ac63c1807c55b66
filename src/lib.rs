//! A Nomad task driver that gives each task its own Consul token and keeps it working.
//!
//! `docs/architecture.md` says what each module is for, and which may use which.

pub mod cli;
pub mod plugin;
pub mod supervisor;
pub mod sys;

mod config;
mod consul;
mod dir;
mod env;
mod fault;
#[cfg(test)]
mod formats;
mod http;
mod identity;
mod metrics;
mod nomad;
mod sandbox;
mod secret;
mod state;
mod task;
mod task_dir;
mod time;
mod word;

/// Runs file I/O off the runtime's one thread, so that a slow disk delays no other task.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) => std::panic::resume_unwind(error.into_panic()),
    }
}

/// Property tests give the same verdict on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
