//! A task's life, as a sequence of hooks around a process.
//!
//! ```text
//! prestart   log in, confirm, write the files     start.rs, tokens.rs
//! start      supervisor, sandbox, process         start.rs
//! poststart  register services, watch the token   tokens.rs
//! stop       deregister, end the process, log out running.rs
//! ```
//!
//! A companion has the token hooks and no process. Nothing here knows Nomad's wire types.

mod charter;
mod companion;
mod environment;
mod events;
mod exec;
mod link;
mod node;
mod running;
mod services;
mod spec;
mod start;
mod status;
mod tenant;
mod tokens;

pub use events::Events;
pub use exec::{Output, Stream};
pub use node::{Node, check_state};
pub use running::Task;
pub use spec::{Port, Spec};
pub use start::StartError;
pub use status::{Status, TokenState, TokenStatus};
