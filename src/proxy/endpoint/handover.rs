//! How a daemon that has stopped passes a task's request to the next.
//!
//! It cannot connect as the task does, since a socket's file is the task's to swap. So it connects in the
//! state directory, and first says which endpoint it means. Daemons of two releases speak this.

use std::path::Path;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::sockets;
use crate::state::ENDPOINTS_SOCKET;

pub async fn connect(state_dir: &Path, name: &str) -> Result<UnixStream> {
    let mut socket = sockets::connect(state_dir, ENDPOINTS_SOCKET).await?;
    socket.write_u16(name.len().try_into()?).await?;
    socket.write_all(name.as_bytes()).await?;
    Ok(socket)
}

pub async fn read_name(socket: &mut UnixStream) -> Result<String> {
    let mut name = vec![0; socket.read_u16().await?.into()];
    socket.read_exact(&mut name).await?;
    Ok(String::from_utf8(name)?)
}
