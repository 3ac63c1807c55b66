//! Consul's HTTP API: the calls, what their replies mean, and the connection budget.

mod agent;
mod datacenters;
mod login;
mod refusal;
mod services;
mod settings;
mod watch;

pub use agent::Agent;
pub use datacenters::Consul;
pub use login::{LoggedIn, Login, LoginError, UNSIGNED_JWT, Urgency, login_meta};
pub use refusal::{Refusal, no_replication, unreachable};
pub use services::{Check, Service};
pub use settings::{Settings, complete};
pub use watch::Health;
