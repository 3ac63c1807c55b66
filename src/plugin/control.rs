//! The socket behind the operator's commands: one JSON request and one reply. It lies in the state
//! directory, which only the agent's user can enter.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, to_value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tracing::error;

use super::{Plugin, Trial};
use crate::config::ConsulOptions;
use crate::consul::{self, Health};
use crate::sandbox::Isolation;
use crate::state::{CONTROL_SOCKET, Records};
use crate::task::{Node, Status, TokenStatus};

const LARGEST_REQUEST: u64 = 4096;
const ROTATE_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    Status,
    /// What a new binary must pass.
    Trial,
    Rotate {
        alloc: String,
        task: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct NodeStatus {
    pub version: String,
    pub sandbox: Isolation,
    pub sandbox_enforces: Vec<String>,
    /// How the plugin reaches Consul, so that `doctor` can take the same way. The password is left out.
    pub consul: ConsulOptions,
    pub consul_fault: Option<String>,
    pub upgrade_refused: Option<String>,
    #[serde(flatten)]
    pub tasks: Status,
}

#[derive(Serialize, Deserialize)]
pub struct Rotated {
    pub replaced: bool,
    #[serde(flatten)]
    pub token: TokenStatus,
}

pub async fn ask_status(state_dir: &Path) -> Result<NodeStatus> {
    ask(state_dir, Request::Status).await
}

pub async fn ask_trial(state_dir: &Path) -> Result<Trial> {
    ask(state_dir, Request::Trial).await
}

pub async fn ask_rotate(state_dir: &Path, alloc: String, task: Option<String>) -> Result<Vec<Rotated>> {
    ask(state_dir, Request::Rotate { alloc, task }).await
}

async fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> Result<T> {
    let connect = async || {
        let records = Records::open(state_dir)?;
        anyhow::Ok(UnixStream::connect(records.short_path(CONTROL_SOCKET)).await?)
    };
    let mut socket = connect().await.map_err(|error| match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::PermissionDenied) => {
            anyhow!("cannot enter {state_dir:?}; run this as the Nomad agent's user")
        }
        _ => anyhow!(
            "no plugin runs with the state_dir {state_dir:?}; start the Nomad agent, or pass --state-dir"
        ),
    })?;
    let mut reply = Vec::new();
    let exchange = async {
        socket.write_all(&serde_json::to_vec(&request)?).await?;
        socket.shutdown().await?;
        socket.read_to_end(&mut reply).await
    };
    tokio::time::timeout(2 * ROTATE_PATIENCE, exchange).await.context("the plugin does not answer")??;
    let reply: Result<T, String> =
        serde_json::from_slice(&reply).context("the plugin went away or is another release; try again")?;
    reply.map_err(|reason| anyhow!(reason))
}

pub(super) async fn serve(plugin: &Arc<Plugin>, node: &Arc<Node>) {
    let listen = || {
        let records = Records::open(&node.state_dir)?;
        records.remove(CONTROL_SOCKET);
        anyhow::Ok(UnixListener::bind(records.short_path(CONTROL_SOCKET))?)
    };
    let Ok(listener) = listen().inspect_err(|error| error!("status and rotate will not work: {error:#}"))
    else {
        return;
    };
    loop {
        let Ok((mut socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let (plugin, node) = (plugin.clone(), node.clone());
        tokio::spawn(async move {
            let mut request = Vec::new();
            (&mut socket).take(LARGEST_REQUEST).read_to_end(&mut request).await?;
            let reply = answer(&plugin, &node, &request).await.map_err(|error| format!("{error:#}"));
            socket.write_all(&serde_json::to_vec(&reply)?).await
        });
    }
}

async fn answer(plugin: &Plugin, node: &Node, request: &[u8]) -> Result<Json> {
    let request = serde_json::from_slice(request)
        .context("the plugin does not understand the request; use its own binary")?;
    Ok(match request {
        Request::Status => to_value(status(plugin, node)?)?,
        Request::Trial => to_value(Trial::of(plugin, node))?,
        Request::Rotate { alloc, task } => {
            let outcomes = node.rotate(&alloc, task.as_deref(), ROTATE_PATIENCE).await?;
            to_value(Vec::from_iter(
                outcomes.into_iter().map(|(token, replaced)| Rotated { replaced, token }),
            ))?
        }
    })
}

fn status(plugin: &Plugin, node: &Node) -> Result<NodeStatus> {
    let sandbox = Isolation::of(&node.options);
    Ok(NodeStatus {
        version: plugin.version.into(),
        sandbox,
        sandbox_enforces: sandbox.enforced().into_iter().map(Into::into).collect(),
        consul: ConsulOptions { auth: None, ..consul::complete(&node.options.consul, crate::env::variable)? },
        consul_fault: match &*node.consul().local().health().borrow() {
            Health::Unreachable(fault) => Some(fault.to_string()),
            _ => None,
        },
        upgrade_refused: plugin.upgrade_refused.borrow().clone(),
        tasks: node.status(),
    })
}
