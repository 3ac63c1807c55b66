//! Nomad's HTTP API, for the operator's commands. The daemon itself never calls it.

mod agent;
mod job;
mod plan;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

pub use agent::AgentInfo;
pub use job::{Group, IdentityBlock, Job, JobFile, Service, Task, Template};

use crate::DRIVER;
use crate::env::{flag, variable};
use crate::http::{Address, Tls, basic_auth};

/// A client need not be within reach of where a command runs.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);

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
    pub datacenter: String,
    pub node_pool: String,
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

pub enum Planned {
    Accepted,
    /// With Nomad's reason.
    Refused(String),
    /// The token may not plan the job.
    Denied,
}

impl Nomad {
    /// From the variables that Nomad's own client reads.
    pub fn from_environment() -> Result<Self> {
        let tls = tls_from_environment()?;
        let address = variable("NOMAD_ADDR").unwrap_or("127.0.0.1:4646".into());
        let use_tls = !address.contains("://") && (tls.ca_file.is_some() || tls.ca_path.is_some());
        Self::at(Address::new(&address, 4646, use_tls, tls).context("NOMAD_ADDR")?, Duration::from_secs(60))
    }

    fn at(address: Address, timeout: Duration) -> Result<Self> {
        let client = address.client(&address.read_pem()?)?.timeout(timeout).build()?;
        Ok(Self { address, client })
    }

    fn request(&self, method: Method, path: &[&str], query: &[(&str, &str)]) -> RequestBuilder {
        let mut request = self.client.request(method, self.address.url(path)).query(query);
        request = request.query(&[("region", variable("NOMAD_REGION"))]);
        if let Some(token) = variable("NOMAD_TOKEN") {
            request = request.header("X-Nomad-Token", token);
        }
        if let Some(auth) = variable("NOMAD_HTTP_AUTH") {
            request = request.header(reqwest::header::AUTHORIZATION, basic_auth(&auth));
        }
        request
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response> {
        request.send().await.map_err(|error| {
            let (address, detail) = (&self.address.text, anyhow::Error::from(error).root_cause().to_string());
            anyhow::anyhow!("cannot reach Nomad at {address}: start it, or set NOMAD_ADDR ({detail})")
        })
    }

    async fn get<T: DeserializeOwned>(&self, path: &[&str], query: &[(&str, &str)]) -> Result<T> {
        let reply = self.send(self.request(Method::GET, path, query)).await?;
        match reply.status() {
            StatusCode::OK => reply
                .json()
                .await
                .with_context(|| format!("{} does not answer as Nomad does", self.address.text)),
            StatusCode::FORBIDDEN => {
                bail!("Nomad denied reading {}: set NOMAD_TOKEN to a token that may", path[0])
            }
            status => bail!("Nomad answered {status}: {:.300}", reply.text().await?.trim()),
        }
    }

    /// Gives the job the identities that the servers would add. Nomad stores nothing.
    pub async fn plan(&self, file: &mut JobFile) -> Result<Planned> {
        let id = unused_name();
        let request =
            self.request(Method::POST, &["job", &id, "plan"], &[("namespace", &file.job.namespace)]);
        let reply = self.send(request.json(&plan::request(&file.whole, &id))).await?;
        match reply.status() {
            StatusCode::OK => {
                plan::Diff::deserialize(&reply.json::<Json>().await?["Diff"])?
                    .add_identities_to(&mut file.job);
                Ok(Planned::Accepted)
            }
            StatusCode::FORBIDDEN => Ok(Planned::Denied),
            status => {
                let reason = reply.text().await?.trim().replace(&id, &file.job.id);
                ensure!(is_about_job(status, &reason), "Nomad answered {status}: {reason:.300}");
                Ok(Planned::Refused(reason))
            }
        }
    }

    /// Asks a client directly, as `nomad alloc logs` does, since servers do not know its configuration.
    pub async fn client_agent(&self, node_id: &str, region: &str) -> Result<AgentInfo> {
        let node: Json = self.get(&["node", node_id], &[]).await?;
        let tls = Tls { server_name: Some(format!("client.{region}.nomad")), ..tls_from_environment()? };
        let address = node["HTTPAddr"].as_str().unwrap_or_default();
        let has_tls = node["TLSEnabled"] == true;
        ensure!(
            has_tls || !self.address.uses_tls(),
            "NOMAD_ADDR has TLS and its agent at {address} has none, so NOMAD_TOKEN is not sent there"
        );
        let client = Self::at(Address::new(address, 4646, has_tls, tls)?, CLIENT_TIMEOUT)?;
        let agent = client.agent().await.ok().filter(|agent| agent.node_id() == Some(node_id));
        agent.with_context(|| format!("its agent cannot be read at {address}"))
    }

    /// A policy can hide one namespace and grant all others, and nothing then shows that one is hidden.
    pub async fn hides_nothing(&self) -> bool {
        let token = self.get::<Json>(&["acl", "token", "self"], &[]).await;
        token.is_ok_and(|token| token["Type"] == "management")
            || self.agent().await.is_ok_and(|agent| !agent.has_acls())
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

    /// Asked for all namespaces at once, Nomad silently leaves out those that the token may not read. Only a
    /// token for every namespace may read one that does not exist.
    pub async fn may_read_all_namespaces(&self) -> bool {
        self.allocations(&unused_name()).await.is_ok()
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

/// Nomad gives a 500 for a job that is not valid, and also when no server can judge it.
fn is_about_job(status: StatusCode, reason: &str) -> bool {
    let has_no_server = ["No cluster leader", "No path to region", "no servers", "failed to get conn"];
    matches!(status, StatusCode::BAD_REQUEST | StatusCode::INTERNAL_SERVER_ERROR)
        && !has_no_server.iter().any(|words| reason.contains(words))
}

fn tls_from_environment() -> Result<Tls> {
    let path = |name| variable(name).map(PathBuf::from);
    Ok(Tls {
        ca_file: path("NOMAD_CACERT"),
        ca_path: path("NOMAD_CAPATH"),
        cert_file: path("NOMAD_CLIENT_CERT"),
        key_file: path("NOMAD_CLIENT_KEY"),
        server_name: variable("NOMAD_TLS_SERVER_NAME"),
        skip_verify: flag("NOMAD_SKIP_VERIFY", variable("NOMAD_SKIP_VERIFY"))? == Some(true),
    })
}

/// No job and no namespace has it.
pub fn unused_name() -> String {
    format!("keeper-{:016x}", fastrand::u64(..))
}

impl Node {
    pub fn is_ready(&self) -> bool {
        self.status == "ready"
    }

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_is_not_blamed_for_an_outage() {
        let failed = StatusCode::INTERNAL_SERVER_ERROR;
        assert!(is_about_job(failed, "rpc error: 1 error occurred: Task group count can't be negative"));
        assert!(!is_about_job(failed, "rpc error: No cluster leader"));
        assert!(!is_about_job(StatusCode::BAD_GATEWAY, "<html>"));
    }
}
