//! How a command reaches Consul: as this node's daemon does or, with no daemon, as the `consul` command does.

use std::path::Path;

use anyhow::{Context, Result};
use reqwest::Method;
use serde::de::DeserializeOwned;

use crate::config::{ConsulOptions, decode};
use crate::consul::{Consul, Settings};
use crate::daemon::{NodeStatus, ask_status};
use crate::env::variable;
use crate::fault::Fault;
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
            // The plugin's options are complete but for the password. Reading our other variables could hide
            // a fault in those options, so only the password is read.
            Ok(status) => Settings::resolve(&status.consul, |name| match name {
                "CONSUL_HTTP_AUTH" => variable(name),
                _ => None,
            }),
            Err(_) => consul_from_environment(),
        };
        Ok(Self { plugin, consul: Consul::new(consul?), operator_token: operator_token()? })
    }

    /// With the operator's token.
    pub async fn read<T: DeserializeOwned>(&self, path: &[&str]) -> Result<T, Fault> {
        let agent = &self.consul.local().agent;
        agent.operate(Method::GET, path, self.operator_token.as_ref(), agent.scope()).await
    }
}

pub fn consul_from_environment() -> Result<Settings> {
    Settings::resolve(&decode::<ConsulOptions>([])?, variable)
}

pub fn operator_token() -> Result<Option<Secret>> {
    let token = match variable("CONSUL_HTTP_TOKEN_FILE") {
        Some(file) => {
            let content = std::fs::read_to_string(&file);
            Some(content.with_context(|| format!("cannot read CONSUL_HTTP_TOKEN_FILE {file:?}"))?)
        }
        None => variable("CONSUL_HTTP_TOKEN"),
    };
    Ok(token.map(|token| Secret::new(token.trim())))
}
