//! A Nomad task driver that gives each task its own Consul token and keeps it working.
//!
//! Each module uses only those listed after it. `docs/architecture.md` has the whole picture.

pub mod identity;
pub mod consul;
pub mod state;
pub mod config;
pub mod fault;
pub mod http;
pub mod metrics;
pub mod secret;
pub mod sys;
pub mod time;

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
