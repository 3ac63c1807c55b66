//! Reaching a Consul or Nomad agent in the ways that their own clients can, and in no other:
//! no redirect is followed and no proxy variable is read, since either could carry a secret away.

mod address;
mod origin;
mod tls;

pub use address::{Address, Target, basic_auth};
pub use tls::{Pem, Tls};
