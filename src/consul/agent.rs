//! Calls to one Consul agent.
//!
//! An agent accepts 200 connections from an address, and Nomad shares ours. Over HTTP/1.1 each call
//! in flight is one connection, so the budget is kept by counting calls: 4 logins, 4 other calls about
//! tokens, 3 about services and, in `watch`, 3 polls and 50 parked watches.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use jiff::Timestamp;
use parking_lot::Mutex;
use reqwest::header::{AUTHORIZATION, HeaderValue};
use reqwest::{Client, Method, RequestBuilder, Version};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::login::{LoggedIn, Login, LoginError, Urgency};
use super::refusal::{self, Refusal};
use crate::fault::{Cause, Fault};
use crate::http::{Address, Pem, basic_auth};
use crate::secret::Secret;
use crate::state::{Home, Scope, Token};

const LOGINS: usize = 4;
const CALLS: usize = 4;
/// They queue apart, so that no number of services keeps a token waiting.
const SERVICE_CALLS: usize = 3;
/// A login that takes longer gives its turn to the next, so that one that hangs holds up no other.
const LOGIN_OVERDUE_AFTER: Duration = Duration::from_secs(3);
const MOST_OVERDUE_LOGINS: usize = 64;
/// Above the 7 s for which Consul holds a call while it has no leader.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);
/// Above Consul's own 60 s between agents: giving up on a login that then succeeds leaks its token.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(90);

pub struct Agent {
    pub address: Address,
    home: Home,
    basic_auth: Option<Secret>,
    scope: Scope,
    clients: Mutex<Clients>,
    logins: Semaphore,
    renewals: Semaphore,
    overdue_logins: Semaphore,
    calls: Semaphore,
    service_calls: Semaphore,
    sent: AtomicU64,
}

#[derive(Default)]
struct Clients {
    pem: Pem,
    by_connection: HashMap<Connection, Client>,
}

/// Which connections a request may use.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Connection {
    Shared,
    /// One HTTP/2 connection that only watches use, so that they cannot take a login's stream.
    Multiplexed(usize),
}

#[derive(Clone, Copy)]
pub enum Consistency {
    Stale,
    /// A leader that has just been elected may not have replayed its log; this waits until it has.
    Consistent,
}

pub(super) struct Reply {
    pub index: u64,
    pub is_http2: bool,
    body: Vec<u8>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Replication {
    pub enabled: bool,
    pub source_datacenter: String,
    pub replication_type: String,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct LoginRequest<'a> {
    auth_method: &'a str,
    bearer_token: &'a Secret,
    meta: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct TokenReply {
    #[serde(rename = "AccessorID")]
    accessor: String,
    #[serde(rename = "SecretID")]
    secret: Secret,
    #[serde(default)]
    local: bool,
    create_time: Timestamp,
    expiration_time: Option<Timestamp>,
    namespace: Option<String>,
    partition: Option<String>,
}

impl Agent {
    pub(super) fn new(address: Address, home: Home, basic_auth: Option<Secret>, scope: Scope) -> Self {
        Self {
            address,
            home,
            basic_auth,
            scope,
            clients: Mutex::default(),
            logins: Semaphore::new(LOGINS),
            renewals: Semaphore::new(LOGINS - 1),
            overdue_logins: Semaphore::new(MOST_OVERDUE_LOGINS),
            calls: Semaphore::new(CALLS),
            service_calls: Semaphore::new(SERVICE_CALLS),
            sent: AtomicU64::new(0),
        }
    }

    pub fn requests_sent(&self) -> u64 {
        self.sent.load(Relaxed)
    }

    pub(super) fn calls_in_flight(&self) -> usize {
        let queues = [&self.logins, &self.overdue_logins, &self.calls, &self.service_calls];
        let free: usize = queues.into_iter().map(Semaphore::available_permits).sum();
        LOGINS + MOST_OVERDUE_LOGINS + CALLS + SERVICE_CALLS - free
    }

    pub(super) async fn login(&self, method: &str, login: &Login<'_>) -> Result<LoggedIn, LoginError> {
        // Renewals queue apart, so a first login never waits behind more than a few of them.
        let renewal_turn =
            if login.urgency == Urgency::Renewal { self.renewals.acquire().await.ok() } else { None };
        let turn = self.logins.acquire().await;
        let meta = login.meta();
        let scope = Scope {
            ns: login.scope.ns.clone().or(self.scope.ns.clone()),
            partition: login.scope.partition.clone().or(self.scope.partition.clone()),
        };
        let request = self.request(Connection::Shared, Method::POST, &["acl", "login"], None)?.query(&scope);
        let request = request.json(&LoginRequest { auth_method: method, bearer_token: login.jwt, meta });
        let give_up_turn = async {
            tokio::time::sleep(LOGIN_OVERDUE_AFTER).await;
            let _overdue = self.overdue_logins.acquire().await;
            drop((turn, renewal_turn));
            std::future::pending::<Infallible>().await
        };
        let reply = tokio::select! {
            reply = self.send(request.timeout(LOGIN_TIMEOUT), Some(login.jwt)) => reply?,
            never = give_up_turn => match never {},
        };
        let reply = reply.map_err(|refusal| LoginError {
            fault: refusal.login_fault(method, login.owner),
            refusal: Some(refusal),
        })?;
        let text = Secret::new(String::from_utf8_lossy(&reply.body));
        let reply: TokenReply = reply.json()?;

        // It goes into headers, env files and JSON as it is; and an empty one would mean the agent's own.
        let is_plain =
            |text: &str| !text.is_empty() && text.bytes().all(|b| b.is_ascii_alphanumeric() || b == b'-');
        if !is_plain(reply.secret.expose()) {
            return Err(Cause::BadRequest
                .because("the login's reply holds no usable token: is this address Consul's?")
                .into());
        }
        let token = Token {
            accessor: reply.accessor,
            secret: reply.secret,
            lifetime: reply.expiration_time.map(|end| end.duration_since(reply.create_time).unsigned_abs()),
            home: self.home,
            scope: Scope { ns: reply.namespace, partition: reply.partition },
        };
        if self.home == Home::Primary && reply.local {
            self.logout(&token).await?;
            return Err(Cause::AuthMethod.because(format!(
                "auth method {method:?} of the primary makes tokens that work only there: set its TokenLocality to \"global\""
            )).into());
        }
        Ok(LoggedIn { token, reply: text })
    }

    pub(super) async fn logout(&self, token: &Token) -> Result<(), Fault> {
        let reply =
            self.call(Method::POST, &["acl", "logout"], Some(&token.secret), |to| to.query(&token.scope));
        match reply.await? {
            Ok(_) => Ok(()),
            Err(refusal)
                if refusal.is_token_not_found() && !self.knows(token, Consistency::Consistent).await? =>
            {
                Ok(())
            }
            Err(refusal) => Err(refusal.fault()),
        }
    }

    pub(super) async fn knows(&self, token: &Token, consistency: Consistency) -> Result<bool, Fault> {
        let mode = match consistency {
            Consistency::Stale => "stale",
            Consistency::Consistent => "consistent",
        };
        let _turn = self.calls.acquire().await;
        Ok(self.read_token(Connection::Shared, token, |to| to.query(&[(mode, "")])).await?.is_some())
    }

    /// `None` if Consul does not find the token. The caller keeps the budget.
    pub(super) async fn read_token(
        &self,
        connection: Connection,
        token: &Token,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Option<Reply>, Fault> {
        let request =
            self.request(connection, Method::GET, &["acl", "token", "self"], Some(&token.secret))?;
        match self.send(complete(request), Some(&token.secret)).await? {
            Ok(reply) if reply.json::<TokenReply>()?.accessor == token.accessor => Ok(Some(reply)),
            Ok(_) => Err(Cause::BadRequest
                .because("Consul answered for another token: does a proxy drop X-Consul-Token?")),
            Err(refusal) if refusal.is_token_not_found() => Ok(None),
            Err(refusal) => Err(refusal.fault()),
        }
    }

    /// Needs no token, and fails if ACLs are off.
    pub async fn replication(&self) -> Result<Replication, Fault> {
        self.get(&["acl", "replication"], None).await
    }

    pub async fn leader(&self) -> Result<String, Fault> {
        let leader =
            Some(self.get::<String>(&["status", "leader"], None).await?).filter(|leader| !leader.is_empty());
        leader.ok_or_else(|| Cause::Unreachable.because("Consul has no leader: check its servers"))
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &[&str], token: Option<&Secret>) -> Result<T, Fault> {
        self.operate(Method::GET, path, token, &Scope::default()).await
    }

    /// Any call with no body.
    pub async fn operate<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &[&str],
        token: Option<&Secret>,
        scope: &Scope,
    ) -> Result<T, Fault> {
        self.call(method, path, token, |to| to.query(scope)).await?.map_err(|refusal| refusal.fault())?.json()
    }

    pub async fn put<T: DeserializeOwned>(
        &self,
        path: &[&str],
        token: &Secret,
        body: &impl Serialize,
    ) -> Result<T, Fault> {
        let reply = self.call(Method::PUT, path, Some(token), |to| to.query(&self.scope).json(body)).await?;
        reply.map_err(|refusal| refusal.fault())?.json()
    }

    pub fn scope(&self) -> &Scope {
        &self.scope
    }

    pub(super) async fn call(
        &self,
        method: Method,
        path: &[&str],
        token: Option<&Secret>,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Result<Reply, Refusal>, Fault> {
        let _turn = self.calls.acquire().await;
        self.send(complete(self.request(Connection::Shared, method, path, token)?), token).await
    }

    /// Like [`Self::call`], for a call about services.
    pub(super) async fn service_call(
        &self,
        method: Method,
        path: &[&str],
        token: &Secret,
        complete: impl FnOnce(RequestBuilder) -> RequestBuilder,
    ) -> Result<Result<Reply, Refusal>, Fault> {
        let _turn = self.service_calls.acquire().await;
        self.send(complete(self.request(Connection::Shared, method, path, Some(token))?), Some(token)).await
    }

    fn request(
        &self,
        connection: Connection,
        method: Method,
        path: &[&str],
        token: Option<&Secret>,
    ) -> Result<RequestBuilder, Fault> {
        let client = self
            .client(connection)
            .map_err(|error| Cause::Tls.because(format!("TLS for Consul: {error:#}")))?;
        let mut request = client.request(method, self.address.url(path)).timeout(CALL_TIMEOUT);
        if let Some(token) = token {
            let header = HeaderValue::from_str(token.expose());
            let mut header =
                header.map_err(|_| Cause::BadRequest.because("the Consul token is not one line of text"))?;
            header.set_sensitive(true);
            request = request.header("X-Consul-Token", header);
        }
        if let Some(auth) = self.basic_auth.as_ref().map(Secret::expose) {
            request = request.header(AUTHORIZATION, basic_auth(auth));
        }
        Ok(request)
    }

    /// The outer error means that no reply came. `secret` is struck out of whatever a reply echoes.
    ///
    /// The future is boxed, or each token's loops would hold room for several requests all their life.
    fn send<'a>(
        &'a self,
        request: RequestBuilder,
        secret: Option<&'a Secret>,
    ) -> BoxFuture<'a, Result<Result<Reply, Refusal>, Fault>> {
        Box::pin(self.exchange(request, secret))
    }

    async fn exchange(
        &self,
        request: RequestBuilder,
        secret: Option<&Secret>,
    ) -> Result<Result<Reply, Refusal>, Fault> {
        self.sent.fetch_add(1, Relaxed);
        let exchange = async {
            let response = request.send().await?;
            let index =
                response.headers().get("X-Consul-Index").and_then(|value| value.to_str().ok()?.parse().ok());
            let (status, is_http2) = (response.status(), response.version() == Version::HTTP_2);
            if status.is_success() {
                return Ok(Ok(Reply {
                    index: index.unwrap_or(1),
                    is_http2,
                    body: response.bytes().await?.into(),
                }));
            }
            let text = response.text().await?;
            let text = secret.map_or(text.clone(), |secret| text.replace(secret.expose(), "<secret>"));
            Ok(Err(Refusal {
                status,
                text: text.trim().chars().filter(|c| !c.is_control()).take(300).collect(),
            }))
        };
        exchange.await.map_err(|error| {
            self.forget_outdated_clients();
            refusal::unreachable(&self.address.text, &reqwest::Error::without_url(error).into())
        })
    }

    fn client(&self, connection: Connection) -> anyhow::Result<Client> {
        let Clients { pem, by_connection } = &mut *self.clients.lock();
        if by_connection.is_empty() {
            *pem = self.address.read_pem()?;
        }
        let client = match by_connection.entry(connection) {
            Entry::Occupied(built) => built.into_mut(),
            Entry::Vacant(vacant) => {
                let builder = self.address.client(pem)?;
                vacant.insert(
                    if connection == Connection::Shared { builder } else { builder.http2_prior_knowledge() }
                        .build()?,
                )
            }
        };
        Ok(client.clone())
    }

    /// Certificates get renewed on disk, and a failed handshake is how we find out.
    fn forget_outdated_clients(&self) {
        let mut clients = self.clients.lock();
        if self.address.read_pem().is_ok_and(|pem| pem != clients.pem) {
            clients.by_connection.clear();
        }
    }
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Fault> {
        // The parser's own message could quote a token.
        serde_json::from_slice(&self.body).map_err(|_| {
            Cause::Unreachable.because("the reply is not Consul's JSON: is this address Consul's?")
        })
    }
}
