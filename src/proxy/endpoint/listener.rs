//! One endpoint's socket, and the limits on its connections.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::TokioTimer;
use rustix::net::{AddressFamily, SendFlags, send, sockopt};
use tokio::io::AsyncWriteExt;
use tokio::io::unix::AsyncFd;
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::caller::Callers;
use super::routes::{Connection, Routes};
use crate::proxy::connection;
use crate::proxy::connector::Socket;
use crate::sockets;

const MOST_CONNECTIONS: usize = 1024;
/// Connections past that limit that are closed gently. Further ones are closed at once, after the same reply.
const MOST_REFUSALS: usize = 256;
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
const LARGEST_HEADER: usize = 32 * 1024;
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Above the 90 s after which Go's clients close an idle connection, so that we never close one under a request.
const NEXT_REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Listener {
    pub callers: Callers,
    routes: Arc<Routes>,
    name: String,
    connections: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
    closed: CancellationToken,
}

impl Listener {
    pub fn new(routes: Arc<Routes>, name: String) -> Arc<Self> {
        Arc::new(Self {
            routes,
            name,
            callers: Callers::default(),
            connections: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            refusals: Arc::new(Semaphore::new(MOST_REFUSALS)),
            closed: CancellationToken::new(),
        })
    }

    /// Ends all its connections too.
    pub fn close(&self) {
        self.closed.cancel();
    }

    pub async fn accept(self: Arc<Self>, listening: Arc<AsyncFd<OwnedFd>>) {
        while let Some(socket) =
            self.closed.run_until_cancelled(sockets::accept_on(&listening, &self.name)).await
        {
            self.admit(socket);
            // A flood of connections must leave the one thread to others too.
            tokio::task::yield_now().await;
        }
    }

    pub fn admit(self: &Arc<Self>, socket: OwnedFd) {
        let background = &self.routes.forwarder.background;
        if let Ok(permit) = self.connections.clone().try_acquire_owned() {
            let listener = self.clone();
            background.linger(async move {
                if let Ok(socket) = stream(socket) {
                    listener.serve(socket).await;
                }
                drop(permit);
            });
            return;
        }
        // A new socket has room for so short a reply.
        let _ = send(&socket, too_many_connections().as_bytes(), SendFlags::NOSIGNAL);
        if let Ok(permit) = self.refusals.clone().try_acquire_owned() {
            background.linger(async move {
                let _ = timeout(REFUSAL_TIMEOUT, close_gently(socket)).await;
                drop(permit);
            });
        }
    }

    async fn serve(&self, socket: impl Socket + 'static) {
        let mut builder = http1::Builder::new();
        builder
            .timer(TokioTimer::new())
            .header_read_timeout(NEXT_REQUEST_TIMEOUT)
            .max_buf_size(LARGEST_HEADER);
        let background = &self.routes.forwarder.background;
        let handler = Connection {
            routes: &self.routes,
            name: &self.name,
            callers: &self.callers,
            has_had_request: AtomicBool::new(false),
        };
        let is_silent = async {
            sleep(FIRST_REQUEST_TIMEOUT).await;
            // After our stop, requests go to the successor unseen.
            if handler.has_had_request.load(Relaxed) || background.is_stopped() {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            () = connection::serve(socket, &builder, &handler, background) => {}
            () = self.closed.cancelled() => {}
            () = is_silent => {}
        }
    }
}

fn stream(socket: OwnedFd) -> io::Result<Box<dyn Socket>> {
    if sockopt::socket_domain(&socket)? == AddressFamily::UNIX {
        Ok(Box::new(UnixStream::from_std(socket.into())?))
    } else {
        Ok(Box::new(TcpStream::from_std(socket.into())?))
    }
}

fn too_many_connections() -> String {
    let message =
        format!("keeper: this endpoint takes at most {MOST_CONNECTIONS} connections; reuse or close some");
    let head = "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: text/plain";
    format!("{head}\r\nContent-Length: {}\r\n\r\n{message}", message.len())
}

/// To close with the request unread would reset the connection, and the caller could lose our reply.
async fn close_gently(socket: OwnedFd) -> io::Result<()> {
    let mut socket = stream(socket)?;
    socket.shutdown().await?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
