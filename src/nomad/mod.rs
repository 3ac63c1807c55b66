//! Nomad's HTTP API, for the operator's commands. The daemon itself never calls it.

mod job;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

pub use job::{Group, Job, Service, Task};

use crate::DRIVER;
use crate::env::{flag, variable};
use crate::http::{Address, Tls, basic_auth};

const DEFAULT_AUTH_METHOD: &str = "nomad-workloads";

pub struct Nomad {
    address: Address,
    client: Client,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Allocation {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "NodeID")]
    pub node_id: String,
    #[serde(rename = "JobID")]
    pub job_id: String,
    pub namespace: String,
    pub task_group: String,
    /// Only in a list.
    #[serde(default)]
    pub job_version: u64,
    client_status: String,
    desired_status: String,
    /// In nanoseconds since the epoch.
    modify_time: i64,
    #[serde(default)]
    task_states: Json,
    /// Absent in a list.
    pub job: Option<Job>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Node {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub address: String,
    pub status: String,
    pub version: String,
    drivers: Option<BTreeMap<String, Driver>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Driver {
    detected: bool,
    pub healthy: bool,
    pub health_description: String,
    attributes: Option<BTreeMap<String, String>>,
}

/// What an agent says of itself.
#[derive(Deserialize)]
pub struct AgentInfo {
    config: Json,
    stats: Json,
}

impl Nomad {
    /// From the variables that Nomad's own client reads.
    pub fn from_environment() -> Result<Self> {
        let path = |name| variable(name).map(PathBuf::from);
        let tls = Tls {
            ca_file: path("NOMAD_CACERT"),
            ca_path: path("NOMAD_CAPATH"),
            cert_file: path("NOMAD_CLIENT_CERT"),
            key_file: path("NOMAD_CLIENT_KEY"),
            server_name: variable("NOMAD_TLS_SERVER_NAME"),
            skip_verify: flag("NOMAD_SKIP_VERIFY", variable("NOMAD_SKIP_VERIFY"))? == Some(true),
        };
        let address = variable("NOMAD_ADDR").unwrap_or("127.0.0.1:4646".into());
        let use_tls = !address.contains("://") && (tls.ca_file.is_some() || tls.ca_path.is_some());
        let address = Address::new(&address, 4646, use_tls, tls).context("NOMAD_ADDR")?;
        let client = address.client(&address.read_pem()?)?.timeout(Duration::from_secs(60)).build()?;
        Ok(Self { address, client })
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> Result<T> {
        let mut request = self.client.get(self.address.url(path)).query(query);
        request = request.query(&[("region", variable("NOMAD_REGION"))]);
        if let Some(token) = variable("NOMAD_TOKEN") {
            request = request.header("X-Nomad-Token", token);
        }
        if let Some(auth) = variable("NOMAD_HTTP_AUTH") {
            request = request.header(reqwest::header::AUTHORIZATION, basic_auth(&auth));
        }
        let address = &self.address.text;
        let reply = request.send().await.map_err(|error| {
            let detail = anyhow::Error::from(error).root_cause().to_string();
            anyhow::anyhow!("cannot reach Nomad at {address}: start it, or set NOMAD_ADDR ({detail})")
        })?;
        match reply.status() {
            StatusCode::OK => {
                reply.json().await.with_context(|| format!("{address} does not answer as Nomad does"))
            }
            StatusCode::FORBIDDEN => {
                bail!("Nomad denied reading {}: set NOMAD_TOKEN to a token that may", path[0])
            }
            status => bail!("Nomad answered {status}: {:.300}", reply.text().await?.trim()),
        }
    }

    pub async fn agent(&self) -> Result<AgentInfo> {
        self.get(&["agent", "self"], &[]).await
    }

    pub async fn nodes(&self) -> Result<Vec<Node>> {
        self.get(&["nodes"], &[]).await
    }

    /// Fails, and never gives an empty list, if the token may not read the namespace.
    pub async fn allocations(&self, namespace: &str) -> Result<Vec<Allocation>> {
        self.get(&["allocations"], &[("namespace", namespace), ("task_states", "false")]).await
    }

    /// Of every namespace that the token may read.
    pub async fn allocations_with_tasks(&self) -> Result<Vec<Allocation>> {
        self.get(&["allocations"], &[("namespace", "*")]).await
    }

    pub async fn may_read_all_namespaces(&self) -> bool {
        self.allocations(&unused_namespace()).await.is_ok()
    }

    pub async fn job(&self, namespace: &str, id: &str) -> Result<Job> {
        self.get(&["job", id], &[("namespace", namespace)]).await
    }

    /// Where this agent gives out the keys that JWTs are signed with.
    pub fn jwks_url(&self) -> String {
        let mut url = self.address.url(&[]);
        url.set_path("/.well-known/jwks.json");
        url.into()
    }

    pub async fn allocation(&self, prefix: &str) -> Result<Allocation> {
        // Nomad matches only whole bytes of an id, so an odd last digit is left out and compared here.
        let is_odd = prefix.replace('-', "").len() % 2 == 1;
        let bytes = if is_odd { &prefix[..prefix.len() - 1] } else { prefix };
        let mut found: Vec<Allocation> =
            self.get(&["allocations"], &[("namespace", "*"), ("prefix", bytes)]).await?;
        found.retain(|alloc| alloc.id.starts_with(prefix));
        let ids: Vec<_> = found.iter().map(|alloc| &*alloc.id).take(10).collect();
        ensure!(!ids.is_empty(), "no allocation that NOMAD_TOKEN may read begins with {prefix:?}");
        ensure!(
            ids.len() == 1,
            "{prefix:?} matches several allocations, so give more of the ID: {}",
            ids.join(", ")
        );
        self.get(&["allocation", ids[0]], &[("namespace", &found[0].namespace)]).await
    }
}

/// Asked for all namespaces at once, Nomad silently leaves out those that the token may not read. Only a
/// token for every namespace may read one that does not exist, such as this.
pub fn unused_namespace() -> String {
    format!("keeper-{:016x}", fastrand::u64(..))
}

impl Node {
    pub fn keeper(&self) -> Option<&Driver> {
        self.drivers.as_ref()?.get(DRIVER).filter(|driver| driver.detected)
    }

    pub fn has_relay(&self) -> bool {
        self.keeper().and_then(|keeper| keeper.attribute("relay")) == Some("true")
    }
}

impl Driver {
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.attributes.as_ref()?.get(&format!("driver.{DRIVER}.{name}")).map(String::as_str)
    }
}

impl Allocation {
    /// It runs, and is meant to.
    pub fn is_up(&self) -> bool {
        self.client_status == "running" && self.desired_status == "run"
    }

    /// One that is only cut off from the servers, and so "unknown", may well be running.
    pub fn is_over(&self) -> bool {
        matches!(self.client_status.as_str(), "complete" | "failed" | "lost")
    }

    pub fn has_changed_since(&self, moment: jiff::Timestamp) -> bool {
        i128::from(self.modify_time) > moment.as_nanosecond()
    }

    pub fn is_running(&self, task: &str) -> bool {
        self.task_states[task]["State"] == "running"
    }

    /// Why the task could not be started, unless it has been since.
    pub fn start_failure(&self, task: &str) -> Option<&str> {
        let events = self.task_states[task]["Events"].as_array()?;
        let telling = ["Started", "Driver Failure", "Setup Failure"];
        let last = events.iter().rfind(|event| telling.iter().any(|kind| event["Type"] == *kind))?;
        if last["Type"] == "Started" { None } else { last["DisplayMessage"].as_str() }
    }
}

impl AgentInfo {
    /// `None` for an agent that is only a server.
    pub fn node_id(&self) -> Option<&str> {
        self.stats["client"]["node_id"].as_str()
    }

    pub fn is_server(&self) -> bool {
        self.stats["nomad"].is_object()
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

    pub fn reaches_consul_at(&self, socket: &Path) -> bool {
        let address = text(&self.consul()["Addr"]).unwrap_or_default();
        address.strip_prefix("unix://").is_some_and(|path| Path::new(path) == socket)
    }

    pub fn has_consul_token(&self) -> bool {
        text(&self.consul()["Token"]).is_some()
    }

    /// Whether servers give an identity to each task that has none.
    pub fn adds_task_identity(&self) -> bool {
        self.consul()["TaskIdentity"].is_object()
    }

    pub fn adds_service_identity(&self) -> bool {
        self.consul()["ServiceIdentity"].is_object()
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
