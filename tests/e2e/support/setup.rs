//! The kinds of cluster that tests start.

use std::fs;
use std::path::Path;

use super::cluster::DIR;
use super::*;

/// A cluster that has not been started, and so can be configured.
pub struct Setup(pub(super) ());

impl Setup {
    pub fn new() -> Self {
        Self(()).file("nomad.d/trace.hcl", "log_level = \"trace\"")
    }

    pub fn file(self, path: &str, content: &str) -> Self {
        let path = Path::new(DIR).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
        self
    }

    pub fn plugin(self, options: &str) -> Self {
        self.file("nomad.d/keeper.hcl", &format!("plugin \"nomad-driver-keeper\" {{\nconfig {{\nstate_dir = \"{DIR}/keeper\"\n{options}\n}}\n}}"))
    }

    /// Spares a test with many tasks a logmon for each.
    pub fn driver_logs(self) -> Self {
        self.plugin("log_collection = \"driver\"").file("nomad.d/trace.hcl", "log_level = \"debug\"")
    }

    /// The plugin reaches Consul through a [`Proxy`].
    pub fn proxied(self, consul_options: &str) -> Self {
        self.plugin(&format!("consul {{\naddress = \"{}\"\n{consul_options}\n}}", proxy::ADDRESS))
    }

    /// With no agent running yet.
    pub fn empty(self) -> Cluster {
        shell(&format!("{} env {DIR}", project("scripts/cluster")));
        let root_token = fs::read_to_string(format!("{DIR}/root-token")).unwrap().trim().into();
        Cluster { consul: Consul { address: "127.0.0.1".into(), root_token } }
    }

    pub fn start(self) -> Cluster {
        let cluster = self.empty();
        cluster.script("up", &[]);
        cluster
    }

    /// Consul also listens on port 8501, for clients with the certificate in `/run/tls`.
    pub fn with_tls(self) -> Self {
        shell(
            "mkdir -p /run/tls/authorities && cd /run/tls
            new() { openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 \"$@\"; }
            for ca in ca other-ca; do new -subj /CN=$ca -keyout $ca.key -out $ca.pem; done
            new -subj /CN=consul.test -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key \\
              -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:consul.test,IP:127.0.0.1
            cp ca.pem authorities",
        );
        let files =
            ["ca", "cert", "key"].map(|name| format!("{name}_file = \"/run/tls/{name}.pem\"\n")).concat();
        self.file(
            "consul.d/tls.hcl",
            &format!("{files}verify_incoming_https = true\nports {{ https = 8501 }}"),
        )
    }

    /// Our Consul is dc2, with no auth method yet, and `consul-primary` at 127.0.0.2 is dc1.
    pub fn start_as_secondary(self, replicates_tokens: bool) -> Cluster {
        let cluster = self.file("consul-primary.address", "127.0.0.2").empty();
        let token = &cluster.consul.root_token;
        let acl = format!(
            "acl {{\nenable_token_replication = {replicates_tokens}\ntokens {{ replication = {token:?} }}\n}}"
        );
        cluster.setup().file(
            "consul.d/dc2.hcl",
            &format!("datacenter = \"dc2\"\nretry_join_wan = [\"127.0.0.2\"]\n{acl}"),
        );
        ["consul-primary", "consul", "nomad"].iter().for_each(|agent| cluster.start(agent));
        cluster
    }

    pub fn start_with_docker(self) -> Cluster {
        let cluster = self.empty();
        cluster.start("docker");
        cluster.script("up", &[]);
        cluster
    }

    /// The server moves to 127.0.0.2, and Nomad and the plugin talk to a client agent.
    pub fn start_with_consul_client(self) -> Cluster {
        let setup = self.file("consul-server.address", "127.0.0.2");
        let cluster = setup
            .file("consul.d/client.hcl", "server = false\nbootstrap = false\nretry_join = [\"127.0.0.2\"]")
            .empty();
        cluster.start("consul-server");
        cluster.script("up", &[]);
        cluster
    }
}
