//! The relay: Nomad's way to Consul, on which the tokens that Nomad logs in for are kept alive.
//!
//! Nomad's login passes through, and Nomad gets the real first token. From then on that secret is an
//! *alias*: a request that carries it goes on with the live token. Any other request passes unchanged.
//! Nomad gives some tasks a pipe to these sockets, so every caller may be a task.

mod agent_self;
mod kept_login;
mod login_request;
mod logins;
mod routes;
mod token_key;
mod xds;

pub use login_request::UNNAMED_NODE;
pub use logins::Logins;
pub use routes::Relay;
pub(super) use token_key::PATH as TOKEN_KEY_PATH;
