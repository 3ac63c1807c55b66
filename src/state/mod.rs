//! What must survive a crash: versioned records, each replaced atomically.
//!
//! ```text
//! .                            locked by the plugin of the one agent that uses the directory
//! lock                         locked by the daemon, and holds its PID
//! daemon.sock, driver.sock     from the plugin to the daemon
//! endpoints.sock               from a daemon that has stopped to the next, with requests from tasks
//! control.sock                 from the commands to the daemon
//! relay/http.sock, grpc.sock   from Nomad and Envoy to the relay
//! crash.log                    why a daemon panicked
//! tokens/<id>.json             one task's tokens, and the state of their consumers
//! files/<id>.json              that task's `file` blocks, written once
//! logins/<id>.json             the tokens, JWTs and services of a login through the relay
//! tasks/<id>/task.json         a task that Nomad started
//! tasks/<id>/supervisor.sock   the way to its process; a PID is never stored
//! tasks/<id>/exit.json         how it ended, written by its supervisor
//! tasks/<id>/stop.json         a stop that has begun and not reached the supervisor
//! users/<uid>                  a link to the directory of the task that has this id
//! users/<uid>.<group>.<random> the same, for an id that a group's tasks share
//! ```

mod common;
mod directory;
mod format1;
mod format2;
mod load;
mod migrate;
mod records;

pub use common::*;
pub use directory::*;
pub use format2::*;
pub use load::{Saved, SavedTask, load};
pub use records::Records;
