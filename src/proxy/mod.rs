//! Forwarding requests to Consul with a credential's live token.

mod connection;
mod connector;
mod endpoint;
mod forward;
mod http1_pool;
mod message;
mod registrations;
mod relay;
mod upstream;

pub use endpoint::{EndpointTask, Endpoints, bind_in_network, bind_in_secrets, new_key};
pub use forward::Forwarder;
pub use registrations::Registrant;
pub use relay::{Logins, Relay, UNNAMED_NODE};
pub use upstream::Upstream;
