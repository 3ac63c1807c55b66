//! The daemon's side of a supervisor's socket. A supervisor is known by its socket and never by its
//! PID, so a dead one cannot be mistaken for another process.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{SocketAddrUnix, bind, connect, listen};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::ipc;
use crate::state::Records;
use crate::supervisor::{Reply, Request, SOCKET};
use crate::sys::path_of;

/// Above the longest that a supervisor takes to start a process.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

pub struct SupervisorClient {
    /// The socket's file. Holding it keeps the supervisor in reach if the state directory is deleted.
    socket_file: Option<OwnedFd>,
}

pub struct Connection(AsyncFd<OwnedFd>);

/// Makes the socket that a new supervisor inherits.
pub fn listen_in(run_dir: &Path) -> Result<OwnedFd> {
    let (socket, records) = (ipc::socket()?, Records::open(run_dir)?);
    bind(&socket, &SocketAddrUnix::new(records.short_path(SOCKET))?)?;
    listen(&socket, 1024)?;
    Ok(socket)
}

impl SupervisorClient {
    pub fn open(run_dir: &Path) -> Result<Self> {
        let path = run_dir.join(SOCKET);
        match rustix::fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
            Ok(file) => Ok(Self { socket_file: Some(file) }),
            Err(Errno::NOENT) => Ok(Self { socket_file: None }),
            Err(errno) => Err(errno).with_context(|| format!("cannot open {path:?}")),
        }
    }

    /// Whether the socket's file was deleted, so that a later daemon could not find the supervisor.
    pub fn is_unlinked(&self) -> bool {
        self.socket_file.as_ref().is_some_and(|file| rustix::fs::fstat(file).is_ok_and(|is| is.st_nlink == 0))
    }

    /// `None` if the supervisor is gone. Otherwise the request is in its queue when this returns.
    pub fn send(&self, request: &Request) -> Result<Option<Connection>> {
        let Some(file) = &self.socket_file else { return Ok(None) };
        let socket = ipc::socket()?;
        let connected = connect(&socket, &SocketAddrUnix::new(path_of(file))?);
        let sent = connected.map_err(Into::into).and_then(|()| ipc::send(&socket, request, &[]));
        match sent.as_ref().err().and_then(Errno::from_io_error) {
            Some(Errno::CONNREFUSED | Errno::CONNRESET | Errno::PIPE) => return Ok(None),
            Some(Errno::MSGSIZE) => bail!("the command is over 200 KB; pass its input on stdin"),
            _ => sent.context("cannot reach the task's supervisor")?,
        }
        Ok(Some(Connection(crate::sys::async_fd(socket)?)))
    }

    /// `None` if the task has ended.
    pub async fn ask(&self, request: &Request, timeout: Duration) -> Result<Option<Reply>> {
        let Some(connection) = self.send(request)? else { return Ok(None) };
        Ok(connection.next_within(timeout).await?.map(|(reply, _)| reply))
    }
}

impl Connection {
    /// `None` when the supervisor has closed it.
    pub async fn next(&self) -> Result<Option<(Reply, Vec<OwnedFd>)>> {
        match self.0.async_io(Interest::READABLE, |socket| ipc::receive(socket)).await? {
            Some((Reply::Refused(reason), _)) => bail!(reason),
            message => Ok(message),
        }
    }

    pub async fn next_within(&self, timeout: Duration) -> Result<Option<(Reply, Vec<OwnedFd>)>> {
        tokio::time::timeout(timeout, self.next()).await.context("the task's supervisor does not answer")?
    }
}
