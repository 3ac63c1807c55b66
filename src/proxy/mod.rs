//! Forwarding requests to Consul with a credential's live token.

mod connection;
mod connector;
mod forward;
mod message;
mod registrations;
mod relay;
mod upstream;

pub use forward::Forwarder;
pub use relay::{Logins, Relay, UNNAMED_NODE};
pub use upstream::Upstream;
