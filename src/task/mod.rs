//! A task's life, as a sequence of hooks: prestart, start, poststart and stop.
//!
//! `process.rs` has them for a task that runs a program, and `companion.rs` for one that keeps the tokens
//! of its siblings. Nothing here knows Nomad's wire types.

mod checks;
mod companion;
mod endpoint;
mod environment;
mod events;
mod exec;
mod host;
mod host_file_watch;
mod node;
mod notifier;
mod process;
mod run;
mod service_watch;
mod services;
mod spec;
mod start_error;
mod status;
mod stored;
mod supervisor_client;
mod token;
mod token_spec;

pub use checks::StartChecks;
pub use exec::{ExecPipe, Output, Session};
pub use host::Host;
pub use node::{Node, Task};
pub use spec::{Port, Spec};
pub use start_error::StartError;
pub use status::OtherTask;
