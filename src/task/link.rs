//! The plugin's side of a supervisor's socket. A supervisor is known by its socket and never by its
//! PID, so a dead one cannot be mistaken for another process.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, bind, connect, listen};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::dir::is_missing;
use crate::state::Records;
use crate::supervisor::{self, Reply, Request, SOCKET};

/// Above the longest that a supervisor takes to start a process.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

/// The directory of one run of a task.
#[derive(Clone)]
pub struct Link(pub PathBuf);

pub struct Connection(AsyncFd<OwnedFd>);

impl Link {
    pub fn records(&self) -> Result<Records> {
        Records::open(&self.0)
    }

    pub fn listen(&self) -> Result<OwnedFd> {
        let (socket, records) = (supervisor::socket()?, self.records()?);
        bind(&socket, &SocketAddrUnix::new(records.short_path(SOCKET))?)?;
        listen(&socket, 1024)?;
        Ok(socket)
    }

    /// `None` if the supervisor is gone.
    pub fn send(&self, request: &Request) -> Result<Option<Connection>> {
        let records = match self.records() {
            Err(error) if is_missing(&error) => return Ok(None),
            opened => opened?,
        };
        let socket = supervisor::socket()?;
        let connected = connect(&socket, &SocketAddrUnix::new(records.short_path(SOCKET))?);
        let sent = connected.map_err(Into::into).and_then(|()| supervisor::send(&socket, request, &[]));
        match sent.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::NOENT | Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => return Ok(None),
            Some(Errno::MSGSIZE) => bail!("the command is over 200 KB; pass its input on stdin"),
            _ => sent.context("cannot reach the task's supervisor")?,
        }
        Ok(Some(Connection(crate::sys::async_fd(socket)?)))
    }

    /// `None` if the task has ended.
    pub async fn ask(&self, request: &Request, timeout: Duration) -> Result<Option<Reply>> {
        let Some(connection) = self.send(request)? else { return Ok(None) };
        let reply = tokio::time::timeout(timeout, connection.next())
            .await
            .context("the task's supervisor does not answer")?;
        Ok(reply?.map(|(reply, _)| reply))
    }
}

impl Connection {
    /// `None` when the supervisor has closed it.
    pub async fn next(&self) -> Result<Option<(Reply, Vec<OwnedFd>)>> {
        match self.0.async_io(Interest::READABLE, |socket| supervisor::receive(socket)).await? {
            Some((Reply::Refused(reason), _)) => bail!(reason),
            message => Ok(message),
        }
    }
}
