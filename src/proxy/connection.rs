//! Serving one HTTP/1 connection, also past the daemon's stop.
//!
//! Closing an idle connection could cut a request that is just being sent, and Nomad never repeats a login.
//! So a daemon that has stopped keeps its connections, passes their next request to its successor, and
//! closes each with that reply.

use std::convert::Infallible;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use http_body_util::BodyExt;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;

use super::connector::Socket;
use super::forward::Stopped;
use super::message::{Request, Response, TokenChange, text};
use super::upstream::remove_connection_headers;
use crate::background::Background;

/// Above the 90 s after which Go's clients close an idle connection themselves.
const IDLE_AFTER_STOP: Duration = Duration::from_secs(100);

pub trait Handler {
    fn handle(&self, request: &mut Request) -> impl Future<Output = Result<Response, Stopped>> + Send;
    /// To the socket that we listened on, where the next daemon accepts.
    fn connect_to_successor(&self) -> impl Future<Output = Result<Box<dyn Socket>>> + Send;
}

pub async fn serve(
    socket: impl Socket + 'static,
    builder: &http1::Builder,
    handler: &(impl Handler + Sync),
    background: &Background,
) {
    let service =
        service_fn(|request| async { Ok::<_, Infallible>(respond(request, handler, background).await) });
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    let stopped_long_ago = async {
        background.stopped().await;
        tokio::time::sleep(IDLE_AFTER_STOP).await;
    };
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = stopped_long_ago => connection.as_mut().graceful_shutdown(),
    }
    let _ = connection.await;
}

async fn respond(
    request: hyper::Request<Incoming>,
    handler: &impl Handler,
    background: &Background,
) -> Response {
    let (head, body) = request.into_parts();
    let mut request = Request::streamed(head, body.boxed_unsync());
    if request.is_blocking_query() {
        request.release_read_buffer();
    }
    let outcome = if background.is_stopped() { Err(Stopped) } else { handler.handle(&mut request).await };
    let mut response = match outcome {
        Ok(response) => response,
        Err(Stopped) => Box::pin(pass_to_successor(request, handler)).await.unwrap_or_else(|error| {
            text(StatusCode::BAD_GATEWAY, format!("keeper: the daemon is being replaced: {error:#}"))
        }),
    };
    if background.is_stopped() {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn pass_to_successor(mut request: Request, handler: &impl Handler) -> Result<Response> {
    let mut copy = request
        .copy(TokenChange::Keep)
        .ok_or_else(|| anyhow::anyhow!("the request is too large to repeat"))?;
    remove_connection_headers(copy.headers_mut());
    let socket = TokioIo::new(handler.connect_to_successor().await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(socket).await?;
    tokio::spawn(connection);
    let mut response = sender.send_request(copy).await?;
    remove_connection_headers(response.headers_mut());
    Ok(response.map(BodyExt::boxed_unsync))
}
