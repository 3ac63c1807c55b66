//! What a Nomad agent says of itself.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::Value as Json;

use super::job::IdentityBlock;
use crate::BINARY;

const DEFAULT_AUTH_METHOD: &str = "nomad-workloads";

#[derive(Clone, Deserialize)]
pub struct AgentInfo {
    config: Json,
    stats: Json,
}

impl AgentInfo {
    /// `None` for an agent that is only a server.
    pub fn node_id(&self) -> Option<&str> {
        self.stats["client"]["node_id"].as_str()
    }

    pub fn is_server(&self) -> bool {
        self.stats["nomad"].is_object()
    }

    pub fn region(&self) -> &str {
        text(&self.config["Region"]).unwrap_or("global")
    }

    pub fn version(&self) -> &str {
        text(&self.config["Version"]["Version"]).unwrap_or_default()
    }

    pub fn has_acls(&self) -> bool {
        self.config["ACL"]["Enabled"] != false
    }

    /// The `config` of our `plugin` block, as it was typed.
    pub fn plugin_config(&self) -> Option<&Json> {
        let ours = self.config["Plugins"].as_array()?.iter().rfind(|plugin| plugin["Name"] == BINARY)?;
        Some(&ours["Config"])
    }

    pub fn plugin_dir(&self) -> PathBuf {
        text(&self.config["PluginDir"]).map_or_else(|| self.data_dir().join("plugins"), Into::into)
    }

    pub fn alloc_dir(&self) -> PathBuf {
        text(&self.config["Client"]["AllocDir"]).map_or_else(|| self.data_dir().join("alloc"), Into::into)
    }

    fn data_dir(&self) -> PathBuf {
        text(&self.config["DataDir"]).unwrap_or_default().into()
    }

    /// `None` if it reaches Consul over TCP.
    pub fn consul_socket(&self) -> Option<&Path> {
        text(&self.consul()["Addr"])?.strip_prefix("unix://").map(Path::new)
    }

    pub fn has_consul_token(&self) -> bool {
        text(&self.consul()["Token"]).is_some()
    }

    /// The options of its `consul` block that make it speak TLS.
    pub fn consul_tls_options(&self) -> Vec<&'static str> {
        let mut options = Vec::new();
        if self.consul()["EnableSSL"] == true {
            options.push("ssl");
        }
        if text(&self.consul()["GRPCCAFile"]).is_some() {
            options.push("grpc_ca_file");
        }
        options
    }

    /// What a server gives a task that has none.
    pub fn task_identity(&self) -> Option<IdentityBlock> {
        let identity = Option::deserialize(&self.consul()["TaskIdentity"]).ok()??;
        Some(IdentityBlock { name: "consul_default".into(), ..identity })
    }

    pub fn service_identity(&self) -> Option<IdentityBlock> {
        Option::deserialize(&self.consul()["ServiceIdentity"]).ok()?
    }

    /// Where Nomad itself logs in for tasks.
    pub fn task_auth_method(&self) -> &str {
        text(&self.consul()["TaskIdentityAuthMethod"]).unwrap_or(DEFAULT_AUTH_METHOD)
    }

    pub fn service_auth_method(&self) -> &str {
        text(&self.consul()["ServiceIdentityAuthMethod"]).unwrap_or(DEFAULT_AUTH_METHOD)
    }

    fn consul(&self) -> &Json {
        &self.config["Consuls"][0]
    }
}

fn text(value: &Json) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}
