//! Envoy's xDS streams. Envoy reads its token once, so each new stream gets the live token in its place.
//! Consul ends a stream whose token has died, and Envoy then opens another by itself.

use std::convert::Infallible;
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::net::UnixStream;

use super::logins::Logins;
use crate::proxy::forward::Forwarder;
use crate::proxy::message::{Request, Response, TOKEN_HEADER, TokenChange};
use crate::proxy::upstream::Upstream;

/// A client that should have no token of its own gives Nomad this one, since Nomad gives proxies a token
/// only if the client has any.
pub const PLACEHOLDER: &str = "keeper";
const UNAVAILABLE: u16 = 14;
const UNAUTHENTICATED: u16 = 16;

pub struct Xds {
    pub upstream: Upstream,
    pub forwarder: Arc<Forwarder>,
    pub logins: Arc<Logins>,
}

impl Xds {
    pub async fn serve(self: Arc<Self>, socket: UnixStream) {
        let service = service_fn(|request| {
            let xds = self.clone();
            async move { Ok::<_, Infallible>(xds.forward(request).await) }
        });
        let _ =
            http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service).await;
    }

    async fn forward(&self, request: hyper::Request<Incoming>) -> Response {
        let (head, body) = request.into_parts();
        if self.upstream.has_sent(&head.headers) {
            return status(UNAVAILABLE, "keeper: the plugin's grpc_address leads back to the relay");
        }
        let mut request = Request::streamed(head, body.boxed_unsync());
        let shown = request.header(TOKEN_HEADER);
        let live;
        let token = match shown.and_then(|secret| self.logins.find_alias(secret)) {
            Some((login, _)) if login.is_open() => {
                login.note_use();
                let Ok(Some(issued)) = self.forwarder.token_of(&login.credential).await else {
                    return status(UNAVAILABLE, "keeper has no token for this proxy now");
                };
                live = issued.token.secret;
                TokenChange::Replace(&live)
            }
            Some(_) => return status(UNAUTHENTICATED, "unauthenticated: ACL not found"),
            None if shown == Some(PLACEHOLDER) => TokenChange::Remove,
            None => TokenChange::Keep,
        };
        let Some(copy) = request.copy(token) else {
            return status(UNAVAILABLE, "keeper: the stream cannot be sent on");
        };
        self.upstream
            .send(copy)
            .await
            .unwrap_or_else(|fault| status(UNAVAILABLE, &format!("keeper: {fault}")))
    }
}

/// Ends a gRPC call before its first message.
fn status(code: u16, message: &str) -> Response {
    let mut response = Response::default();
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    let message = utf8_percent_encode(message, NON_ALPHANUMERIC).to_string();
    headers.insert("grpc-message", message.try_into().expect("it is plain text"));
    response
}
