//! HTTP/1 connections to Consul that are kept for the next request.
//!
//! Idle connections count against the agent's limit of 200, but to open one costs more than a request does. So all
//! are kept through a burst, and only a few after it.

use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::connector::Connector;
use super::message::{Body, Response, guarded};

/// Below the size from which glibc maps fresh pages for each buffer, which costs more than the extra reads do.
const LARGEST_READ: usize = 64 * 1024;
const MOST_IDLE_AFTER_BURST: usize = 32;
const BURST_ENDS_AFTER: Duration = Duration::from_millis(250);
/// Below the two minutes after which Consul closes an idle connection under a request.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(50);

pub struct Http1Pool {
    connector: Connector,
    idle: Arc<Mutex<Idle>>,
}

#[derive(Default)]
struct Idle {
    /// The most recently used is last.
    connections: Vec<(SendRequest<Body>, Instant)>,
    is_being_pruned: bool,
}

/// Goes back to the pool when the reply's body has been sent or given up.
struct InUse {
    connection: Option<SendRequest<Body>>,
    idle: Arc<Mutex<Idle>>,
}

impl Http1Pool {
    pub fn new(connector: Connector) -> Self {
        Self { connector, idle: Arc::default() }
    }

    pub async fn send(&self, mut request: hyper::Request<Body>) -> Result<Response> {
        while let Some(mut connection) = self.take_idle() {
            match connection.try_send_request(request).await {
                Ok(response) => return Ok(self.keep_after(response, connection)),
                // Consul had closed the connection before any of the request was written.
                Err(mut error) => match error.take_message() {
                    Some(unsent) => request = unsent,
                    None => return Err(error.into_error().into()),
                },
            }
        }
        let mut connection = Box::pin(self.connect()).await?;
        let response = connection.send_request(request).await?;
        Ok(self.keep_after(response, connection))
    }

    async fn connect(&self) -> Result<SendRequest<Body>> {
        let socket = TokioIo::new(self.connector.connect().await?.0);
        let (connection, driver) = Builder::new().max_buf_size(LARGEST_READ).handshake(socket).await?;
        tokio::spawn(driver);
        Ok(connection)
    }

    /// One whose reply was given up never becomes ready, and is pruned.
    fn take_idle(&self) -> Option<SendRequest<Body>> {
        let connections = &mut self.idle.lock().connections;
        let position = connections.iter().rposition(|(connection, _)| connection.is_ready())?;
        Some(connections.remove(position).0)
    }

    fn keep_after(
        &self,
        response: hyper::Response<hyper::body::Incoming>,
        connection: SendRequest<Body>,
    ) -> Response {
        let in_use = InUse { connection: Some(connection), idle: self.idle.clone() };
        response.map(|body| guarded(body, in_use).boxed_unsync())
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        let mut idle = self.idle.lock();
        idle.connections.extend(self.connection.take().map(|connection| (connection, Instant::now())));
        // There is no runtime if the daemon is just exiting.
        if !idle.is_being_pruned
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            idle.is_being_pruned = true;
            runtime.spawn(prune(Arc::downgrade(&self.idle)));
        }
    }
}

/// Ends when no connection is idle.
async fn prune(idle: Weak<Mutex<Idle>>) {
    loop {
        sleep(BURST_ENDS_AFTER).await;
        let Some(idle) = idle.upgrade() else { return };
        let Idle { connections, is_being_pruned } = &mut *idle.lock();
        connections.retain(|(connection, since)| !connection.is_closed() && since.elapsed() < IDLE_TIMEOUT);
        let surplus = connections.len().saturating_sub(MOST_IDLE_AFTER_BURST);
        let unused = connections[..surplus].partition_point(|(_, since)| since.elapsed() >= BURST_ENDS_AFTER);
        connections.drain(..unused);
        if connections.is_empty() {
            *is_being_pruned = false;
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use futures_util::future::join_all;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::UnixListener;
    use tokio::sync::Barrier;

    use super::*;
    use crate::http::{Address, Pem, Tls};
    use crate::proxy::message::full;

    const BURST: usize = 40;

    #[tokio::test]
    async fn a_bursts_connections_are_used_again_and_then_mostly_closed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("s");
        let listener = UnixListener::bind(&path).unwrap();
        let (accepted, all_asked) = (Arc::new(AtomicUsize::new(0)), Arc::new(Barrier::new(BURST)));
        let counting = accepted.clone();
        tokio::spawn(async move {
            while let Ok((mut socket, _)) = listener.accept().await {
                counting.fetch_add(1, Relaxed);
                let all_asked = all_asked.clone();
                tokio::spawn(async move {
                    while socket.read(&mut [0; 999]).await.unwrap() > 0 {
                        all_asked.wait().await;
                        socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx").await.unwrap();
                    }
                });
            }
        });
        let address = Address::new(path.to_str().unwrap(), 0, false, Tls::default()).unwrap();
        let pool = Http1Pool::new(Connector::new(&address, &Pem::default(), false).unwrap());
        let call = async || pool.send(hyper::Request::new(full(""))).await.unwrap().collect().await.unwrap();
        let ready = || pool.idle.lock().connections.iter().filter(|(one, _)| one.is_ready()).count();

        join_all((0..BURST).map(|_| call())).await;
        let pruned = async {
            while pool.idle.lock().connections.len() > MOST_IDLE_AFTER_BURST
                || ready() < MOST_IDLE_AFTER_BURST
            {
                sleep(Duration::from_millis(10)).await;
            }
        };
        tokio::time::timeout(IDLE_TIMEOUT, pruned).await.unwrap();
        join_all((0..BURST).map(|_| call())).await;
        assert_eq!(accepted.load(Relaxed), 2 * BURST - MOST_IDLE_AFTER_BURST);
    }
}
