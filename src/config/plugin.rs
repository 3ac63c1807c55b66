//! The options that an operator sets in the agent's `plugin` block.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::schema::{choice, options};
use super::values::{Capability, IdRanges, Name, Unveil};

options! {
    pub struct PluginOptions {
        /// Where tokens and running tasks are recorded. One agent to a directory. For root it is
        /// `/var/lib/nomad-driver-keeper`, for others `~/.local/state/nomad-driver-keeper`.
        state_dir: Option<PathBuf>,
        /// Who writes the tasks' logs: `"nomad"`, with a logmon process for each task, or `"driver"`.
        log_collection: LogCollection = "nomad",
        /// Serves Prometheus metrics at `/metrics` on this IP address and port.
        metrics_address: Option<SocketAddr>,
        /// With `false`, tasks see the host's files and processes, as under `raw_exec`.
        sandbox: bool = true,
        /// Lets a job set `user = "root"`.
        allow_root: bool = false,
        /// The capabilities that a job may ask for with `cap_add`.
        allow_caps: Vec<Capability>,
        /// Lets tasks read the system's programs, libraries and common files of `/etc`.
        unveil_defaults: bool = true,
        /// More host paths for every task, such as `"rx:/opt/app"`: `r` read, `w` write, `x` execute,
        /// `c` create and remove.
        unveil_paths: Vec<Unveil>,
        /// Lets a job name host paths with `unveil`.
        unveil_by_task: bool = false,
        /// The ids given to tasks whose job names no user.
        dynamic_uids: IdRanges = "90000-99999",
        /// User ids that no job may name, such as `"1-999,5000"`.
        denied_host_uids: IdRanges = "",
        /// Group ids that a job's user must not have.
        denied_host_gids: IdRanges = "",
        /// Variables that are removed from every task's environment. `*` matches any text.
        denied_envvars: Vec<String>,
        /// Serves the [relay](../docs/relay.md) at `relay/http.sock` and `relay/grpc.sock` in `state_dir`, and
        /// keeps the tokens that Nomad logs in for through it.
        relay: bool = false,
        /// With the relay: how long a replaced token stays valid after Nomad has fetched the new one from
        /// `_keeper/token`.
        logout_delay: Duration = "1m",
        /// Lets a job ask for an [endpoint](../docs/endpoint.md), which lends it our certificate and our
        /// address at the Consul agent.
        allow_endpoint: bool = true,
        /// Where Consul is reached without HTTPS: the connections to it that all endpoints share. With the
        /// 64 that we use ourselves, keep it below the Consul agent's `http_max_conns_per_client`.
        endpoint_connections: u32 = 96,
        /// How Consul is reached.
        consul: ConsulOptions,
    }
}

choice! {
    pub enum LogCollection { Nomad = "nomad", Driver = "driver" }
}

options! {
    #[derive(Serialize, Deserialize)]
    pub struct ConsulOptions {
        /// `host:port`, an `http://` or `https://` URL, or `unix:///path`. Falls back on
        /// `CONSUL_HTTP_ADDR`, then on `127.0.0.1:8500`.
        address: Option<String>,
        /// With the relay: the agent's gRPC address, for Envoy. It is reached with TLS if it has `https://`, or
        /// with a `grpc_ca_file`. Falls back on `CONSUL_GRPC_ADDR`, then on `127.0.0.1:8502`.
        grpc_address: Option<String>,
        /// The only CA to trust there. Falls back on `CONSUL_GRPC_CACERT`, then on `ca_file`.
        grpc_ca_file: Option<PathBuf>,
        /// The JWT auth method that tasks log in to.
        auth_method: Name = "nomad-workloads",
        /// Uses TLS for an address with no scheme. Falls back on `CONSUL_HTTP_SSL`, then on whether this
        /// block names a certificate.
        ssl: Option<bool>,
        /// With `false`, any server certificate is accepted. Falls back on `CONSUL_HTTP_SSL_VERIFY`.
        verify_ssl: Option<bool>,
        /// The only CA to trust. Falls back on `CONSUL_CACERT`.
        ca_file: Option<PathBuf>,
        /// A directory of such CAs. Falls back on `CONSUL_CAPATH`.
        ca_path: Option<PathBuf>,
        /// A client certificate. Falls back on `CONSUL_CLIENT_CERT`.
        cert_file: Option<PathBuf>,
        /// Its key. Falls back on `CONSUL_CLIENT_KEY`.
        key_file: Option<PathBuf>,
        /// The name on the server's certificate. Falls back on `CONSUL_TLS_SERVER_NAME`.
        tls_server_name: Option<Name>,
        /// `user:password` for a proxy in front of Consul. Falls back on `CONSUL_HTTP_AUTH`.
        auth: Option<String>,
        /// Consul Enterprise: the auth method's namespace. Falls back on `CONSUL_NAMESPACE`.
        namespace: Option<Name>,
        /// Consul Enterprise: the auth method's partition. Falls back on `CONSUL_PARTITION`.
        partition: Option<Name>,
        /// Where to log in if this datacenter cannot, for want of token replication.
        primary: Option<PrimaryOptions>,
    }
}

options! {
    #[derive(Serialize, Deserialize)]
    pub struct PrimaryOptions {
        /// An agent of the primary datacenter. It is reached with the same certificates.
        address: String,
        /// An auth method there that makes global tokens. Falls back on the name used locally.
        auth_method: Option<Name>,
        /// The name on that agent's certificate.
        tls_server_name: Option<Name>,
    }
}

impl PluginOptions {
    pub fn state_dir(&self) -> PathBuf {
        self.state_dir.clone().unwrap_or_else(default_state_dir)
    }
}

pub fn default_state_dir() -> PathBuf {
    match std::env::home_dir() {
        Some(home) if !rustix::process::geteuid().is_root() => home.join(".local/state/nomad-driver-keeper"),
        _ => "/var/lib/nomad-driver-keeper".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::schema::reference;
    use crate::config::{TaskOptions, decode};

    #[test]
    fn an_absent_block_gives_the_safe_defaults() {
        let options: PluginOptions = decode([]).unwrap();
        assert!(options.sandbox && !options.allow_root && !options.unveil_by_task);
        assert!(options.allow_caps.is_empty() && options.metrics_address.is_none());
        assert_eq!(&*options.consul.auth_method, "nomad-workloads");
    }

    #[test]
    fn the_published_reference_matches_the_declarations() {
        for (file, page) in [
            ("plugin-spec/plugin-options.md", reference::<PluginOptions>("Plugin options")),
            ("plugin-spec/task-options.md", reference::<TaskOptions>("Task options")),
        ] {
            if std::env::var_os("UPDATE_SPEC").is_some() {
                std::fs::write(file, &page).unwrap();
            }
            assert_eq!(std::fs::read_to_string(file).unwrap(), page, "{file} is stale");
        }
    }
}
