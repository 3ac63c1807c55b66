use std::process::ExitCode;

use nomad_driver_keeper::{cli, daemon, plugin, supervisor, sys};

/// A build can be given another version, as the upgrade tests do.
const VERSION: &str = match option_env!("KEEPER_VERSION") {
    Some(version) => version,
    None => env!("CARGO_PKG_VERSION"),
};

fn main() -> ExitCode {
    let first_argument = std::env::args_os().nth(1);
    // A supervisor must stay small and have one thread, so it builds no parser and no runtime.
    let outcome = if first_argument.as_ref().is_some_and(|mode| mode == supervisor::MODE) {
        supervisor::run().map(|()| ExitCode::SUCCESS)
    } else if first_argument.as_ref().is_some_and(|mode| mode == daemon::MODE) {
        block_on(|| daemon::run(VERSION)).map(|()| ExitCode::SUCCESS)
    } else if first_argument.is_none() && plugin::is_launched_by_nomad() {
        block_on(|| plugin::run(VERSION)).map(|()| ExitCode::SUCCESS)
    } else {
        block_on(|| cli::run(VERSION))
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("Error: {error:#}");
        ExitCode::FAILURE
    })
}

/// The futures are large. In the frame of `main`, they would add to the stack of every supervisor.
#[inline(never)]
fn block_on<T>(work: impl AsyncFnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    sys::use_built_in_resolver();
    sys::share_one_heap();
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(8).build()?;
    let outcome = runtime.block_on(work());
    // File I/O that hangs must not keep the process from ending.
    runtime.shutdown_background();
    outcome
}
