//! The socket behind the operator's commands: one JSON request and one reply. It lies in the state
//! directory, which only the agent's user can enter.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value as Json, to_value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::parts::Daemon;
use super::rotate::{ROTATE_TIMEOUT, Rotated, rotate};
use super::status::NodeStatus;
use super::trial::Trial;
use crate::state::CONTROL_SOCKET;

const LARGEST_REQUEST: u64 = 1 << 20;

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
    /// Does for these allocations what Nomad's logout at the relay does.
    EndAllocations(Vec<String>),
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

/// Returns how many logins are being ended.
pub async fn ask_end_allocations(state_dir: &Path, alloc_ids: Vec<String>) -> Result<usize> {
    ask(state_dir, Request::EndAllocations(alloc_ids)).await
}

async fn ask<T: DeserializeOwned>(state_dir: &Path, request: Request) -> Result<T> {
    let mut socket = match crate::sockets::connect(state_dir, CONTROL_SOCKET).await {
        Ok(socket) => socket,
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(ErrorKind::PermissionDenied) => {
            bail!("cannot enter {state_dir:?}; run this as the Nomad agent's user")
        }
        Err(_) => bail!(
            "no daemon runs with the state_dir {state_dir:?}; start the Nomad agent, or pass --state-dir"
        ),
    };
    let mut reply = Vec::new();
    let exchange = async {
        socket.write_all(&serde_json::to_vec(&request)?).await?;
        socket.shutdown().await?;
        socket.read_to_end(&mut reply).await
    };
    timeout(2 * ROTATE_TIMEOUT, exchange).await.context("the daemon does not answer")??;
    let reply: Result<T, String> = serde_json::from_slice(&reply).context(
        "the daemon went away or is another release; try again, with the binary in Nomad's plugin_dir",
    )?;
    reply.map_err(|reason| anyhow!(reason))
}

pub(super) async fn serve(daemon: Arc<Daemon>) -> Infallible {
    loop {
        let socket = daemon.sockets.accept_stream(CONTROL_SOCKET).await;
        daemon.host.background.linger(timeout(2 * ROTATE_TIMEOUT, attend(daemon.clone(), socket)));
    }
}

async fn attend(daemon: Arc<Daemon>, mut socket: UnixStream) -> io::Result<()> {
    let mut request = Vec::new();
    (&mut socket).take(LARGEST_REQUEST).read_to_end(&mut request).await?;
    let reply = answer(&daemon, &request).await.map_err(|error| format!("{error:#}"));
    socket.write_all(&serde_json::to_vec(&reply)?).await
}

async fn answer(daemon: &Daemon, request: &[u8]) -> Result<Json> {
    let request = serde_json::from_slice(request)
        .context("the daemon does not understand the request; use the binary that is installed")?;
    Ok(match request {
        Request::Status => to_value(NodeStatus::of(daemon).await?)?,
        Request::Trial => to_value(Trial {
            state_dir: daemon.host.state_dir.clone(),
            config: daemon.settings.config.clone(),
        })?,
        Request::EndAllocations(alloc_ids) => {
            ensure!(!daemon.host.background.is_stopped(), "the daemon is being replaced; try again");
            to_value(daemon.logins.close_allocations(&alloc_ids))?
        }
        Request::Rotate { alloc, task } => tokio::select! {
            biased;
            () = daemon.host.background.stopped() => bail!("the daemon was replaced meanwhile; see `status`, or try again"),
            outcomes = rotate(daemon.kept_tokens(), &alloc, task.as_deref()) => to_value(outcomes?)?,
        },
    })
}
