//! The relay's sockets, and what happens to each HTTP request.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hyper::header::ACCEPT_ENCODING;
use hyper::server::conn::http1;
use hyper::{Method, StatusCode};
use rustix::net::SocketType;
use tokio::sync::Semaphore;

use super::kept_login::KeptLogin;
use super::login_request::NomadLogin;
use super::logins::Logins;
use super::xds::{PLACEHOLDER, Xds};
use super::{agent_self, token_key};
use crate::proxy::connection::{self, Handler};
use crate::proxy::connector::Socket;
use crate::proxy::forward::{Forwarder, Stopped};
use crate::proxy::message::{Request, Response, TokenChange, json, text, token_not_found};
use crate::proxy::registrations::{Operation, Registrations, Sender};
use crate::proxy::upstream::Upstream;
use crate::sockets::{self, Sockets};
use crate::state::{Alias, RELAY_GRPC_SOCKET, RELAY_HTTP_SOCKET};

/// Twice Consul's own limit for a value or a transaction. A larger body is streamed, and so not repeated.
const LARGEST_BUFFERED_BODY: usize = 1 << 20;
/// For the bodies of all requests in flight. Past it they are streamed too.
const BUFFER_MEMORY: usize = 64 << 20;
/// On each socket. Further connections wait, so that no caller can take all of the daemon's descriptors.
const MOST_CONNECTIONS: usize = 16_384;

pub struct Relay {
    forwarder: Arc<Forwarder>,
    logins: Arc<Logins>,
    state_dir: PathBuf,
    grpc_uses_tls: bool,
    buffer_memory: Arc<Semaphore>,
}

impl Relay {
    pub fn start(
        forwarder: Arc<Forwarder>,
        grpc: Upstream,
        logins: Arc<Logins>,
        sockets: Arc<Sockets>,
    ) -> Result<()> {
        sockets.listen(RELAY_HTTP_SOCKET, SocketType::STREAM)?;
        sockets.listen(RELAY_GRPC_SOCKET, SocketType::STREAM)?;
        let background = forwarder.background.clone();
        let relay = Arc::new(Self {
            forwarder: forwarder.clone(),
            logins: logins.clone(),
            state_dir: sockets.state_dir().to_owned(),
            grpc_uses_tls: grpc.uses_tls(),
            buffer_memory: Arc::new(Semaphore::new(BUFFER_MEMORY)),
        });
        background.spawn(relay.accept(sockets.clone()));
        background.spawn(accept_xds(Arc::new(Xds { upstream: grpc, forwarder, logins }), sockets));
        Ok(())
    }

    async fn accept(self: Arc<Self>, sockets: Arc<Sockets>) {
        let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
        while let Ok(permit) = connections.clone().acquire_owned().await {
            let (relay, socket) = (self.clone(), sockets.accept_stream(RELAY_HTTP_SOCKET).await);
            self.forwarder.background.linger(async move {
                connection::serve(socket, &http1::Builder::new(), &*relay, &relay.forwarder.background).await;
                drop(permit);
            });
        }
    }

    async fn send(&self, sender: Sender<'_>, request: &mut Request) -> Result<Response, Stopped> {
        match sender {
            Sender::Kept(login) => Ok(self.forwarder.send_as(login.credential(), request).await?.response),
            Sender::Other(token) => Ok(self.forwarder.send(request, token).await),
        }
    }

    async fn read_token(
        &self,
        login: &KeptLogin,
        alias: &Alias,
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        let read =
            self.forwarder.read_token_as(&login.credential, request, &alias.secret, Some(&alias.accessor));
        let response = read.await?;
        // Nomad fails a login whose token it cannot read back, so a stored reply must serve for that too.
        let is_outage =
            response.status().is_server_error() || response.status() == StatusCode::TOO_MANY_REQUESTS;
        if is_outage && login.was_just_replayed() {
            return Ok(json(alias.reply.expose().to_owned()));
        }
        Ok(response)
    }
}

/// A stream has no end to wait for, so it is cut when the daemon stops. Envoy keeps its configuration, and reconnects.
async fn accept_xds(xds: Arc<Xds>, sockets: Arc<Sockets>) {
    let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let serving = xds.clone().serve(sockets.accept_stream(RELAY_GRPC_SOCKET).await);
        xds.forwarder.background.spawn(async move {
            serving.await;
            drop(permit);
        });
    }
}

impl Handler for Relay {
    async fn handle(&self, request: &mut Request) -> Result<Response, Stopped> {
        if self.forwarder.upstream.has_sent(&request.head.headers) {
            let message =
                "keeper: the plugin's consul address leads back to the relay; give it the Consul agent's own";
            return Ok(text(StatusCode::LOOP_DETECTED, message));
        }
        if request.buffer(LARGEST_BUFFERED_BODY, &self.buffer_memory).await.is_err() {
            return Ok(text(StatusCode::BAD_REQUEST, "keeper: the request's body is cut short"));
        }
        let (method, path) = (request.head.method.clone(), request.path().into_owned());
        if method == Method::POST
            && path == "/v1/acl/login"
            && let Some(login) = NomadLogin::parse(request)
        {
            return Box::pin(self.logins.log_in(login)).await;
        }

        let token = request.token();
        let known = token.as_ref().and_then(|secret| self.logins.find_alias(secret));
        let sender = match &known {
            Some((login, _)) if login.is_open() => {
                login.note_use();
                Sender::Kept(&**login)
            }
            Some(_) => return Ok(token_not_found()),
            None if token.as_deref() == Some(PLACEHOLDER) => Sender::Other(TokenChange::Remove),
            None => Sender::Other(TokenChange::Keep),
        };
        if let Some(operation) = Operation::of(&method, &path) {
            let registrations =
                Registrations { forwarder: &self.forwarder, sender, all: self.logins.registrants() };
            return Box::pin(registrations.handle(operation, request)).await;
        }
        match (&*path, &known) {
            (token_key::PATH, _) => {
                Box::pin(token_key::answer(
                    &self.forwarder,
                    known.as_ref().map(|(login, _)| &**login),
                    request,
                ))
                .await
            }
            ("/v1/acl/logout", Some((login, _))) if method == Method::POST => {
                if self.forwarder.background.is_stopped() {
                    return Err(Stopped);
                }
                Ok(Box::pin(self.logins.log_out(login)).await)
            }
            ("/v1/acl/token/self", Some((login, alias))) => {
                Box::pin(self.read_token(login, alias, request)).await
            }
            (agent_self::PATH, _) => {
                if self.grpc_uses_tls {
                    request.head.headers.remove(ACCEPT_ENCODING);
                }
                Box::pin(agent_self::answer(self.send(sender, request), self.grpc_uses_tls)).await
            }
            _ => self.send(sender, request).await,
        }
    }

    async fn connect_to_successor(&self) -> Result<Box<dyn Socket>> {
        Ok(Box::new(sockets::connect(&self.state_dir, RELAY_HTTP_SOCKET).await?))
    }
}
