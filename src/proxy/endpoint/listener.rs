//! One endpoint's socket, and the limits on its connections.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper_util::rt::TokioTimer;
use rustix::net::{AddressFamily, sockopt};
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
/// Connections that are being told of that limit. Further ones are closed with no word.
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
        let is_unix = sockopt::socket_domain(listening.get_ref()) == Ok(AddressFamily::UNIX);
        while let Some(socket) =
            self.closed.run_until_cancelled(sockets::accept_on(&listening, &self.name)).await
        {
            let _ = if is_unix {
                UnixStream::from_std(socket.into()).map(|stream| self.admit(stream))
            } else {
                TcpStream::from_std(socket.into()).map(|stream| self.admit(stream))
            };
            // A flood of connections must leave the one thread to others too.
            tokio::task::yield_now().await;
        }
    }

    pub fn admit(self: &Arc<Self>, socket: impl Socket + 'static) {
        let background = &self.routes.forwarder.background;
        if let Ok(permit) = self.connections.clone().try_acquire_owned() {
            let listener = self.clone();
            background.linger(async move {
                listener.serve(socket).await;
                drop(permit);
            });
        } else if let Ok(permit) = self.refusals.clone().try_acquire_owned() {
            background.linger(async move {
                let _ = timeout(REFUSAL_TIMEOUT, refuse(socket)).await;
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

async fn refuse(mut socket: impl Socket) -> std::io::Result<()> {
    let message =
        format!("keeper: this endpoint takes at most {MOST_CONNECTIONS} connections; reuse or close some");
    let head = "HTTP/1.1 429 Too Many Requests\r\nConnection: close\r\nContent-Type: text/plain";
    let reply = format!("{head}\r\nContent-Length: {}\r\n\r\n{message}", message.len());
    socket.write_all(reply.as_bytes()).await?;
    socket.shutdown().await?;
    // To close with the request unread would reset the connection, and the reply would be lost.
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
