//! Sending a request on to Consul, and handing its reply back as it comes. There is no timeout, and
//! dropping the call cancels the request.

use std::sync::Arc;

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use parking_lot::Mutex;

use super::connector::Connector;
use super::http1_pool::{Http1Pool, IDLE_TIMEOUT};
use super::message::{Body, Response, guarded};
use crate::consul::unreachable;
use crate::fault::Fault;
use crate::http::{Address, Pem, basic_auth};
use crate::secret::Secret;

/// Of the 250 streams that Consul allows on an HTTP/2 connection.
const STREAMS_PER_CONNECTION: usize = 200;

pub struct Upstream {
    address: Address,
    is_grpc: bool,
    authorization: Option<HeaderValue>,
    /// Marks our requests, so that one that comes back to us is recognised.
    via: HeaderValue,
    pool: Mutex<Option<Arc<Pool>>>,
    /// So that a burst of first requests makes one pool.
    opening: tokio::sync::Mutex<()>,
}

struct Pool {
    pem: Pem,
    connections: Connections,
}

enum Connections {
    Http1(Http1Pool),
    Http2(Http2Pool),
}

struct Http2Pool {
    connector: Connector,
    /// Each is one connection, and its count of references is that of its streams.
    clients: Mutex<Vec<Arc<Client<Connector, Body>>>>,
}

impl Upstream {
    pub fn http(address: Address, credentials: Option<&Secret>) -> Self {
        Self {
            authorization: credentials.map(|secret| basic_auth(secret.expose())),
            ..Self::new(address, false)
        }
    }

    pub fn grpc(address: Address) -> Self {
        Self::new(address, true)
    }

    fn new(address: Address, is_grpc: bool) -> Self {
        let via = format!("1.1 keeper-{:016x}", fastrand::u64(..)).try_into().expect("it is plain text");
        Self {
            address,
            is_grpc,
            authorization: None,
            via,
            pool: Mutex::default(),
            opening: Default::default(),
        }
    }

    pub fn uses_tls(&self) -> bool {
        self.address.uses_tls()
    }

    /// Whether many requests share one connection. Until the first request, that is a guess.
    pub fn shares_connections(&self) -> bool {
        self.pool
            .lock()
            .as_ref()
            .map_or(self.uses_tls(), |pool| matches!(pool.connections, Connections::Http2(_)))
    }

    pub fn has_sent(&self, headers: &HeaderMap) -> bool {
        headers.get_all(header::VIA).iter().any(|via| via == self.via)
    }

    pub async fn send(&self, request: hyper::Request<Body>) -> Result<Response, Fault> {
        self.try_send(request).await.map_err(|error| {
            self.forget_outdated_pool();
            unreachable(&self.address.text, &error)
        })
    }

    async fn try_send(&self, mut request: hyper::Request<Body>) -> Result<Response> {
        let headers = request.headers_mut();
        remove_connection_headers(headers);
        headers.append(header::VIA, self.via.clone());
        if self.is_grpc {
            headers.insert(header::TE, HeaderValue::from_static("trailers"));
        }
        if let Some(authorization) = &self.authorization {
            headers.entry(header::AUTHORIZATION).or_insert_with(|| authorization.clone());
        }

        let opened = self.pool.lock().clone();
        let pool = match opened {
            Some(pool) => pool,
            None => Box::pin(self.open_pool()).await?,
        };
        let path = self.address.origin.path_of(request.uri()).context("the request's path is not valid")?;
        let mut response = match &pool.connections {
            Connections::Http1(connections) => {
                *request.uri_mut() = path.into();
                request.headers_mut().insert(header::HOST, self.address.origin.host.clone());
                connections.send(request).await?
            }
            Connections::Http2(connections) => {
                *request.uri_mut() = self.address.origin.with_path(path)?;
                request.headers_mut().remove(header::HOST);
                connections.send(request).await?
            }
        };
        remove_connection_headers(response.headers_mut());
        *response.version_mut() = hyper::Version::HTTP_11;
        Ok(response)
    }

    async fn open_pool(&self) -> Result<Arc<Pool>> {
        let _turn = self.opening.lock().await;
        if let Some(pool) = self.pool.lock().clone() {
            return Ok(pool);
        }
        let pem = self.address.read_pem()?;
        // Knowing the protocol beforehand lets a burst of requests share the first connection.
        let is_http2 = self.is_grpc || Connector::new(&self.address, &pem, true)?.speaks_http2().await?;
        let connector = Connector::new(&self.address, &pem, is_http2)?;
        let connections = if is_http2 {
            Connections::Http2(Http2Pool { connector, clients: Mutex::default() })
        } else {
            Connections::Http1(Http1Pool::new(connector))
        };
        let pool = Arc::new(Pool { pem, connections });
        *self.pool.lock() = Some(pool.clone());
        Ok(pool)
    }

    /// Certificates get renewed on disk, and a failed handshake is how we find out.
    fn forget_outdated_pool(&self) {
        self.pool.lock().take_if(|pool| self.address.read_pem().is_ok_and(|pem| pem != pool.pem));
    }
}

impl Http2Pool {
    async fn send(&self, request: hyper::Request<Body>) -> Result<Response> {
        let client = self.client();
        let response = client.request(request).await?;
        // The stream counts for as long as its body lives.
        Ok(response.map(|body| guarded(body, client).boxed_unsync()))
    }

    fn client(&self) -> Arc<Client<Connector, Body>> {
        let mut clients = self.clients.lock();
        let has_room = |client: &&Arc<_>| Arc::strong_count(client) <= STREAMS_PER_CONNECTION;
        if let Some(client) = clients.iter().find(has_room) {
            return client.clone();
        }
        let client = Client::builder(TokioExecutor::new())
            .http2_only(true)
            // A caller that does not read fills only its own stream's window, and so holds up no other.
            .http2_initial_stream_window_size(128 * 1024)
            .http2_initial_connection_window_size(1 << 30)
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(self.connector.clone());
        let client = Arc::new(client);
        clients.push(client.clone());
        client
    }
}

/// These are about one connection, and not about the message.
pub fn remove_connection_headers(headers: &mut HeaderMap) {
    let is_about_connection = |name: &&HeaderName| {
        matches!(
            name.as_str(),
            "connection"
                | "expect"
                | "keep-alive"
                | "proxy-connection"
                | "te"
                | "transfer-encoding"
                | "upgrade"
        )
    };
    // Most messages have none, and one pass over a few names is cheaper than a look-up for each of these.
    while let Some(name) = headers.keys().find(is_about_connection).cloned() {
        headers.remove(name);
    }
}
