//! The consumers of a credential. Each has its own state and its own loop, and none waits for another,
//! except that a notice and the gate follow the files.
//!
//! | Consumer | With each token it |
//! |---|---|
//! | `files` | writes the task's files |
//! | `notice` | tells the task, once the files are written |
//! | `services` | registers the services again |
//! | `gate` | lets a served task start, once the files are written |
//!
//! The loops reach the world through small traits, so that `simulation` can run them on a virtual clock.

mod files;
mod gate;
mod notice;
mod services;
#[cfg(test)]
mod simulation;
mod task;

pub use files::FileWriter;
pub use gate::run_gate;
pub use notice::{Notified, Notifier};
pub use services::Services;
pub use task::Delivery;
