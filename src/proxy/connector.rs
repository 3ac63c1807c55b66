//! Opening a connection to Consul: over TCP or a unix socket, with or without TLS.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::Uri;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::TokioIo;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio_rustls::TlsConnector;

use crate::http::{Address, Pem, Target};

/// As for logins.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Connector {
    target: Arc<Target>,
    tls: Option<(TlsConnector, ServerName<'static>)>,
}

pub trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Connection for Box<dyn Socket> {
    fn connected(&self) -> Connected {
        Connected::new()
    }
}

impl Connector {
    /// With `offers_http2`, the server must be known to take that offer, or [`Self::speaks_http2`] be asked.
    pub fn new(address: &Address, pem: &Pem, offers_http2: bool) -> anyhow::Result<Self> {
        let mut tls = None;
        if address.uses_tls() {
            let mut config = address.tls_config(pem)?;
            config.alpn_protocols.retain(|protocol| offers_http2 || protocol != b"h2");
            tls = Some((Arc::new(config).into(), address.server_name().to_owned().try_into()?));
        }
        Ok(Self { target: Arc::new(address.target()), tls })
    }

    /// Connects once to find out.
    pub async fn speaks_http2(&self) -> io::Result<bool> {
        if self.tls.is_none() { Ok(false) } else { Ok(self.connect().await?.1) }
    }

    /// Also returns whether the server chose HTTP/2.
    pub async fn connect(&self) -> io::Result<(Box<dyn Socket>, bool)> {
        let connect = async {
            let socket: Box<dyn Socket> = match &*self.target {
                Target::Unix(path) => Box::new(UnixStream::connect(path).await?),
                Target::Tcp(host, port) => {
                    let socket = TcpStream::connect((&**host, *port)).await?;
                    socket.set_nodelay(true)?;
                    Box::new(socket)
                }
            };
            let Some((tls, name)) = &self.tls else { return Ok((socket, false)) };
            let socket = tls.connect(name.clone(), socket).await?;
            let is_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
            Ok((Box::new(socket) as Box<dyn Socket>, is_http2))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, connect).await?
    }
}

impl tower::Service<Uri> for Connector {
    type Response = TokioIo<Box<dyn Socket>>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        let connector = self.clone();
        Box::pin(async move { Ok(TokioIo::new(connector.connect().await?.0)) })
    }
}
