//! One identity's tokens: log in, confirm, renew, retire.
//!
//! A [`Credential`] publishes tokens, and its consumers acknowledge them. It does not know what they do
//! with a token. An old token is logged out when every consumer has acknowledged a later one, and all
//! tokens are when the last consumer has detached.
//!
//! `machine` decides, and does no I/O. `manager` carries its decisions out, against an [`Issuer`] and on
//! the credential's clock. `saver` keeps the credential's record on disk.

mod handle;
mod issuer;
mod machine;
mod manager;
mod problems;
mod registry;
mod saver;
mod status;

pub use handle::{Credential, TokenEvent};
pub use issuer::{ConsulIssuer, Issuer, JwtSource};
pub use machine::LONGEST_BACKOFF;
pub use manager::manage;
pub use problems::Area;
pub use registry::Registry;
pub use saver::{RecordFile, Store, keep_saved};
pub use status::{Condition, Kept, LONG_TTL_ADVICE, SHORT_JWT_LIFE, TokenStatus};
