//! The files in a task's directory that hold its JWT and its token.

mod envoy;
mod files;
mod gate;
mod jwt;
mod overwrites;

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

pub use envoy::proxy_token;
pub use files::{Files, Readers, SI_TOKEN, TOKEN_FILE, TOKEN_VARIABLES};
pub use gate::{Gate, TEMPLATE};
pub use jwt::{IdentityNames, Jwt};
pub use overwrites::Overwrites;

use crate::dir::Dir;

/// Where a task's files are on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskDir {
    pub alloc_dir: PathBuf,
    pub task: String,
}

impl TaskDir {
    pub fn path(&self) -> PathBuf {
        self.alloc_dir.join(&self.task)
    }

    /// Opened for each use, so that we never keep Nomad from unmounting `secrets/`.
    pub fn open(&self) -> Result<Dir> {
        Dir::open(&self.alloc_dir)?.enter(&self.task)
    }

    pub fn has(&self, path: &str) -> bool {
        self.open().is_ok_and(|dir| dir.has(path))
    }
}
