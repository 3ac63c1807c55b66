//! How a command reaches Consul: as this node's plugin does or, with no plugin, as the `consul` command does.

use std::path::Path;

use anyhow::{Context, Result};

use crate::config::{ConsulOptions, decode};
use crate::consul::{Consul, Settings};
use crate::env::variable;
use crate::plugin::{NodeStatus, ask_status};
use crate::secret::Secret;

pub struct Clients {
    pub plugin: Result<NodeStatus>,
    pub consul: Consul,
    pub operator_token: Option<Secret>,
}

impl Clients {
    pub async fn new(state_dir: &Path) -> Result<Self> {
        let plugin = ask_status(state_dir).await;
        let consul = match &plugin {
            // Its options are complete but for the password, and our own variables must not mend them.
            Ok(status) => Settings::resolve(&status.consul, |name| {
                variable(name).filter(|_| name == "CONSUL_HTTP_AUTH")
            }),
            Err(_) => consul_from_environment(),
        };
        Ok(Self { plugin, consul: Consul::new(consul?), operator_token: operator_token()? })
    }
}

pub fn consul_from_environment() -> Result<Settings> {
    Settings::resolve(&decode::<ConsulOptions>(&[])?, variable)
}

pub fn operator_token() -> Result<Option<Secret>> {
    let read = |file| {
        std::fs::read_to_string(&file).with_context(|| format!("cannot read CONSUL_HTTP_TOKEN_FILE {file:?}"))
    };
    let token =
        variable("CONSUL_HTTP_TOKEN_FILE").map(read).transpose()?.or_else(|| variable("CONSUL_HTTP_TOKEN"));
    Ok(token.map(|token| Secret::new(token.trim())))
}
