//! The files in a task's directory that hold its JWT and its token.

mod envoy;
mod executable;
mod files;
mod gate;
mod jwt;
mod location;
mod overwrites;

pub use envoy::proxy_token;
pub use executable::make_executable;
pub use files::{SI_TOKEN, TOKEN_FILE, TOKEN_VARIABLES, TokenFiles, give_back_si_token, token_ownership};
pub use gate::{Gate, Rendered, TEMPLATE};
pub use jwt::{IdentityNames, Jwt};
pub use location::ENDPOINT_SOCKET;
pub use overwrites::Overwrites;

pub use crate::state::TaskDir;
