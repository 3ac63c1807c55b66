//! What happens to each request at an endpoint.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::Result;
use hyper::{Method, StatusCode};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::budget::{InFlight, Slot};
use super::caller::{Caller, Callers};
use super::handover;
use crate::proxy::connection::Handler;
use crate::proxy::connector::Socket;
use crate::proxy::forward::{Forwarder, Stopped};
use crate::proxy::message::{Request, Response, hold_during_body, text};
use crate::proxy::registrations::{Operation, Registrant, Registrations, Sender};
use crate::proxy::relay::TOKEN_KEY_PATH;

/// Consul's own limit for a value or a transaction is 512 KiB, unless its operator raises it.
const LARGEST_BODY: usize = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
/// For all tasks, where requests share connections: 32 of them, with 200 streams each.
const MOST_STREAMS: usize = 6400;
/// Above Consul's longest blocking query.
const BLOCKING_QUERY_TIMEOUT: Duration = Duration::from_secs(11 * 60);

/// What all endpoints share.
pub struct Routes {
    pub forwarder: Arc<Forwarder>,
    state_dir: PathBuf,
    in_flight: InFlight,
    /// The most requests in flight, where each takes a connection to Consul.
    most_connections: usize,
    /// Also the tasks that have ended, and whose services are still to go.
    registrants: Mutex<Vec<Weak<dyn Registrant>>>,
}

impl Routes {
    pub fn new(forwarder: Arc<Forwarder>, state_dir: PathBuf, most_connections: usize) -> Self {
        Self {
            forwarder,
            state_dir,
            in_flight: InFlight::default(),
            most_connections,
            registrants: Mutex::default(),
        }
    }

    pub fn add_registrant(&self, task: Weak<dyn Registrant>) {
        let mut registrants = self.registrants.lock();
        registrants.retain(|present| present.strong_count() > 0);
        registrants.push(task);
    }

    fn registrants(&self) -> Vec<Arc<dyn Registrant>> {
        self.registrants.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

pub struct Connection<'a> {
    pub routes: &'a Routes,
    /// That of the endpoint's socket.
    pub name: &'a str,
    pub callers: &'a Callers,
    pub has_had_request: AtomicBool,
}

#[derive(Debug, PartialEq)]
enum Route {
    Forward,
    ReadToken,
    Refuse(&'static str),
}

/// The real token must not reach the task, nor may the task end it or make another.
fn route(method: &Method, path: &str) -> Route {
    if path == "/v1/acl/token/self" && method == Method::GET {
        Route::ReadToken
    } else if path == "/v1/acl" || path.starts_with("/v1/acl/") {
        Route::Refuse("of the ACL API, a keeper endpoint passes only GET /v1/acl/token/self")
    } else if path == TOKEN_KEY_PATH {
        Route::Refuse("a keeper endpoint gives out no token; go on with the key")
    } else {
        Route::Forward
    }
}

impl Handler for Connection<'_> {
    async fn handle(&self, request: &mut Request) -> Result<Response, Stopped> {
        self.has_had_request.store(true, Relaxed);
        let (routes, forwarder) = (self.routes, &*self.routes.forwarder);
        let Some(caller) = request.token().and_then(|key| self.callers.find(&key)) else {
            return Ok(denied("a keeper endpoint takes only its task's key, as in CONSUL_HTTP_TOKEN"));
        };
        if forwarder.upstream.has_sent(&request.head.headers) {
            return Ok(text(StatusCode::LOOP_DETECTED, "keeper: this endpoint is at Consul's own address"));
        }
        let (route, operation) = {
            let (method, path) = (&request.head.method, request.path());
            (route(method, &path), Operation::of(method, &path))
        };
        if let Route::Refuse(reason) = route {
            return Ok(denied(reason));
        }
        let shares_connections = forwarder.upstream.shares_connections();
        let limit = if shares_connections { MOST_STREAMS } else { routes.most_connections };
        let Some(slot) = Slot::take(&caller.in_flight, &routes.in_flight, limit) else {
            return Ok(too_many_requests(&caller, shares_connections));
        };
        if let Err(refusal) = read_body(&caller, request).await {
            return Ok(*refusal);
        }

        let credential = caller.task.credential();
        if let Some(operation) = operation {
            let sender = Sender::Kept(&*caller.task);
            let registrations = Registrations { forwarder, sender, all: routes.registrants() };
            Box::pin(registrations.handle(operation, request)).await
        } else if route == Route::ReadToken {
            Box::pin(forwarder.read_token_as(credential, request, &caller.key, None)).await
        } else if request.is_blocking_query() {
            self.send_blocking_query(caller, slot, request).await
        } else {
            Ok(hold_during_body(forwarder.send_as(credential, request).await?.response, slot))
        }
    }

    async fn connect_to_successor(&self) -> Result<Box<dyn Socket>> {
        Ok(Box::new(handover::connect(&self.routes.state_dir, self.name).await?))
    }
}

impl Connection<'_> {
    /// Consul holds a blocking query, and counts its connection, even after the caller has hung up. So the
    /// query goes on here too, and keeps its slot.
    async fn send_blocking_query(
        &self,
        caller: Arc<Caller>,
        slot: Slot,
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        let (forwarder, mut request) = (self.routes.forwarder.clone(), request.detach());
        let query = tokio::spawn(async move {
            let sent = forwarder.send_as(caller.task.credential(), &mut request);
            match timeout(BLOCKING_QUERY_TIMEOUT, sent).await {
                Ok(forwarded) => Ok(hold_during_body(forwarded?.response, slot)),
                Err(_) => {
                    Ok(text(StatusCode::GATEWAY_TIMEOUT, "keeper: Consul has not answered in 11 minutes"))
                }
            }
        });
        query.await.unwrap_or(Err(Stopped))
    }
}

/// With the whole body in memory, the request can be repeated with the next token.
async fn read_body(caller: &Caller, request: &mut Request) -> Result<(), Box<Response>> {
    let outcome = timeout(BODY_TIMEOUT, request.buffer(LARGEST_BODY, &caller.body_memory)).await;
    let (status, message) = match outcome {
        Ok(Ok(())) if request.buffered().is_some() => return Ok(()),
        Ok(Ok(())) => (
            StatusCode::PAYLOAD_TOO_LARGE,
            "keeper: a request's body may have 8 MiB, and those of one task 16 MiB together",
        ),
        Ok(Err(_)) => (StatusCode::BAD_REQUEST, "keeper: the request's body is cut short"),
        Err(_) => (StatusCode::REQUEST_TIMEOUT, "keeper: the request's body took over 30 s"),
    };
    Err(Box::new(text(status, message)))
}

/// It begins as Consul's refusals do, which its clients look for.
fn denied(reason: &str) -> Response {
    text(StatusCode::FORBIDDEN, format!("Permission denied: {reason}"))
}

fn too_many_requests(caller: &Caller, shares_connections: bool) -> Response {
    let mut message = format!(
        "keeper: this task has {} requests in flight, which is all of its share of this node's",
        caller.in_flight.count()
    );
    if !shares_connections {
        message += ". Each takes a connection to Consul: for more, let the plugin reach Consul over HTTPS, or raise \
                    its endpoint_connections and the Consul agent's http_max_conns_per_client";
    }
    text(StatusCode::TOO_MANY_REQUESTS, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_the_acl_api_only_reading_ones_token_passes() {
        assert_eq!(route(&Method::GET, "/v1/acl/token/self"), Route::ReadToken);
        assert_eq!(route(&Method::PUT, "/v1/kv/acl/login"), Route::Forward);
        for (method, path) in [
            (Method::DELETE, "/v1/acl/token/self"),
            (Method::GET, "/v1/acl/token/self/"),
            (Method::GET, "/v1/acl/tokens"),
            (Method::POST, "/v1/acl/logout"),
            (Method::GET, "/v1/kv/_keeper/token"),
        ] {
            assert!(matches!(route(&method, path), Route::Refuse(_)), "{method} {path}");
        }
    }
}
