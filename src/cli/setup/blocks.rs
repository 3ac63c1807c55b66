//! The configuration that `setup` prints for Nomad's agents.

use std::path::Path;

use anyhow::Result;
use hcl::{Block, Body};

use crate::BINARY;
use crate::config::ConsulOptions;
use crate::consul::Settings;
use crate::http::Target;
use crate::secret::Secret;
use crate::state::{RELAY_GRPC_SOCKET, RELAY_HTTP_SOCKET};

pub const SERVER: &str = r#"consul {
  # The relay can replace a token only until its JWT expires.
  service_identity {
    aud = ["consul.io"]
    ttl = "8760h"
  }

  task_identity {
    aud = ["consul.io"]
    ttl = "8760h"
  }
}
"#;

pub struct Primary {
    pub address: String,
    pub auth_method: String,
}

pub struct Blocks<'a> {
    pub state_dir: &'a Path,
    /// How this command reaches Consul.
    pub consul: &'a ConsulOptions,
    pub auth_method: &'a str,
    pub client_token: Option<Secret>,
    pub primary: Option<Primary>,
}

impl Blocks<'_> {
    pub fn client(&self) -> Result<String> {
        let state_dir = std::path::absolute(self.state_dir)?;
        let socket = |name| format!("unix://{}", state_dir.join(name).display());
        let nomads = Block::builder("consul")
            .add_attribute(("address", socket(RELAY_HTTP_SOCKET)))
            .add_attribute(("grpc_address", socket(RELAY_GRPC_SOCKET)))
            .add_attribute(("service_auth_method", self.auth_method))
            .add_attribute(("task_auth_method", self.auth_method))
            .add_attributes(self.client_token.as_ref().map(|token| ("token", token.expose())));
        let config = Block::builder("config")
            .add_attribute(("relay", true))
            .add_attribute(("state_dir", state_dir.display().to_string()))
            .add_block(self.plugins_consul()?);
        let plugin = Block::builder("plugin").add_label(BINARY).add_block(config.build());
        Ok(hcl::format::to_string(
            &Body::builder().add_block(nomads.build()).add_block(plugin.build()).build(),
        )?)
    }

    fn plugins_consul(&self) -> Result<Block> {
        let options = self.consul;
        let mut block = Block::builder("consul")
            .add_attribute(("address", local_agent(options)?))
            .add_attribute(("auth_method", self.auth_method));
        for (name, path) in [
            ("ca_file", &options.ca_file),
            ("ca_path", &options.ca_path),
            ("cert_file", &options.cert_file),
            ("key_file", &options.key_file),
            ("grpc_ca_file", &options.grpc_ca_file),
        ] {
            if let Some(path) = path {
                block = block.add_attribute((name, std::path::absolute(path)?.display().to_string()));
            }
        }
        for (name, value) in [
            ("grpc_address", options.grpc_address.as_deref()),
            ("tls_server_name", options.tls_server_name.as_deref()),
            ("namespace", options.namespace.as_deref()),
            ("partition", options.partition.as_deref()),
        ] {
            block = block.add_attributes(value.map(|value| (name, value)));
        }
        if let Some(Primary { address, auth_method }) = &self.primary {
            let primary = Block::builder("primary")
                .add_attribute(("address", &**address))
                .add_attribute(("auth_method", &**auth_method));
            block = block.add_block(primary.build());
        }
        Ok(block.build())
    }
}

/// This command may talk to any agent, but a node's services belong with the one on that node.
fn local_agent(options: &ConsulOptions) -> Result<String> {
    let address = Settings::resolve(options, |_| None)?.local;
    let scheme = if address.uses_tls() { "https" } else { "http" };
    Ok(match address.target() {
        Target::Unix(path) => format!("unix://{}", path.display()),
        Target::Tcp(host, port) if host == "localhost" || host.starts_with("127.") => {
            format!("{scheme}://{host}:{port}")
        }
        Target::Tcp(_, port) => format!("{scheme}://127.0.0.1:{port}"),
    })
}
