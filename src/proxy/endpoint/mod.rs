//! The endpoint: a task's own way to Consul. The task holds a key that never changes, and each request
//! that carries it goes on with the task's live token.

mod bind;
mod budget;
mod caller;
mod handover;
mod listener;
mod listeners;
mod routes;

pub use bind::{bind_in_network, bind_in_secrets};
pub use caller::{EndpointTask, new_key};
pub use listeners::Endpoints;
