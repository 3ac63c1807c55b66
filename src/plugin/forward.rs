//! Passing Nomad's driver calls to the daemon. While the daemon changes, calls wait; one that a daemon did not
//! finish is sent again, and a stream is opened again. So Nomad never sees the change.

use std::convert::Infallible;
use std::error::Error as _;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use futures_util::future::{BoxFuture, FutureExt};
use futures_util::stream::{self, BoxStream, StreamExt};
use hyper::http::uri::PathAndQuery;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::transport::Channel;
use tonic::{Code, Request, Response, Status, Streaming};

use super::multiplex::Multiplexer;
use super::session::{DaemonState, RETRY_INTERVAL, Sessions};
use crate::daemon::start_status;
use crate::task::StartError;
use crate::wire::driver::FingerprintResponse;
use crate::wire::driver::driver_server::SERVICE_NAME;
use crate::wire::driver::fingerprint_response::HealthState;
use crate::wire::keeper::call::Method;

/// How long a call waits for a daemon. Above the time that it takes to replace one that hangs.
const HOLD_TIMEOUT: Duration = Duration::from_secs(120);
const LARGEST_MESSAGE: usize = 64 << 20;

type Replies = BoxStream<'static, Result<Bytes, Status>>;
type Client = tonic::client::Grpc<Channel>;

#[derive(Clone)]
pub struct Forwarder {
    pub sessions: Arc<Sessions>,
    pub multiplexer: Arc<Multiplexer>,
}

impl tonic::server::NamedService for Forwarder {
    const NAME: &'static str = SERVICE_NAME;
}

impl tower::Service<hyper::Request<Body>> for Forwarder {
    type Response = hyper::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Self::Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: hyper::Request<Body>) -> Self::Future {
        let path = request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        let mut daemon = self.sessions.state.subscribe();
        daemon.mark_changed();
        let multiplexer = self.multiplexer.clone();
        let handler = tower::service_fn(move |request: Request<Streaming<Bytes>>| {
            Call { path: path.clone(), daemon: daemon.clone() }
                .forward(request.into_inner(), multiplexer.clone())
        });
        Box::pin(async move {
            let mut server = tonic::server::Grpc::new(RawCodec).max_decoding_message_size(LARGEST_MESSAGE);
            Ok(server.streaming(handler, request).await)
        })
    }
}

struct Call {
    path: PathAndQuery,
    daemon: watch::Receiver<DaemonState>,
}

impl Call {
    fn method(&self) -> &str {
        self.path.path().rsplit('/').next().unwrap_or_default()
    }

    fn is(&self, method: &str) -> bool {
        self.method() == method
    }

    async fn forward(
        self,
        mut requests: Streaming<Bytes>,
        multiplexer: Arc<Multiplexer>,
    ) -> Result<Response<Replies>, Status> {
        // Nomad ends a plugin whose Init fails, which would hide why there is no daemon.
        if self.is("Init") || self.is("Shutdown") {
            return Err(Status::unimplemented(""));
        }
        if self.is("ExecTaskStreaming") {
            return self.interactive(requests).await.map(Response::new);
        }
        let request = requests.message().await?.unwrap_or_default();
        drop(requests);
        let replies = match self.method() {
            "WaitTask" => multiplexer.open(Method::WaitTask(request.to_vec())).take(1).boxed(),
            "TaskStats" => multiplexer.open(Method::TaskStats(request.to_vec())).boxed(),
            "Fingerprint" | "TaskEvents" => self.endless_stream(request),
            _ => stream::iter([Ok(self.unary(request).await?)]).boxed(),
        };
        Ok(Response::new(replies))
    }

    async fn unary(mut self, request: Bytes) -> Result<Bytes, Status> {
        let mut deadline = None;
        loop {
            let give_up_at = deadline.unwrap_or_else(|| Instant::now() + HOLD_TIMEOUT);
            let mut client = self.client(give_up_at).await?;
            let attempt = async {
                client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
                client.unary(Request::new(request.clone()), self.path.clone(), RawCodec).await
            };
            match attempt.await {
                Ok(reply) => return Ok(reply.into_inner()),
                Err(status) if is_daemons_answer(&status) => return Err(without_metadata(&status)),
                Err(status) => {
                    let give_up_at = *deadline.get_or_insert(Instant::now() + HOLD_TIMEOUT);
                    // A stop may take long enough to meet many daemons.
                    if self.is("StopTask") {
                        deadline = None;
                    } else if Instant::now() > give_up_at {
                        return Err(self.failure(format!("no daemon answers: {}", status.message())));
                    }
                }
            }
            self.until_retry().await;
        }
    }

    /// Nomad opens such a stream again without pause, or takes its end for a fault of the driver.
    fn endless_stream(self, request: Bytes) -> Replies {
        let replies = stream::try_unfold((self, request, None), async |(mut call, request, mut open)| {
            let reply = call.next_reply(&request, &mut open).await?;
            Ok(Some((reply, (call, request, open))))
        });
        replies.boxed()
    }

    async fn next_reply(
        &mut self,
        request: &Bytes,
        open: &mut Option<Streaming<Bytes>>,
    ) -> Result<Bytes, Status> {
        loop {
            if let Some(replies) = open {
                match replies.message().await {
                    Ok(Some(reply)) => return Ok(reply),
                    Err(status) if is_daemons_answer(&status) => return Err(without_metadata(&status)),
                    Ok(None) | Err(_) => *open = None,
                }
                self.until_retry().await;
            }
            let has_news = self.daemon.has_changed().unwrap_or(false);
            let state = self.daemon.borrow_and_update().clone();
            match state {
                DaemonState::Attached(channel) => match self.open_stream(channel, request.clone()).await {
                    Ok(replies) => *open = Some(replies),
                    Err(status) if is_daemons_answer(&status) => return Err(without_metadata(&status)),
                    Err(_) => self.until_retry().await,
                },
                DaemonState::Failed { reason, .. } if has_news && self.is("Fingerprint") => {
                    return Ok(unhealthy(reason));
                }
                DaemonState::Failed { .. } | DaemonState::Changing => {
                    let _ = self.daemon.changed().await;
                    self.daemon.mark_changed();
                }
            }
        }
    }

    async fn open_stream(&self, channel: Channel, request: Bytes) -> Result<Streaming<Bytes>, Status> {
        let mut client = client_of(channel);
        client.ready().await.map_err(|error| Status::unavailable(error.to_string()))?;
        Ok(client.server_streaming(Request::new(request), self.path.clone(), RawCodec).await?.into_inner())
    }

    /// A command cannot be started twice, so this call stays with its daemon.
    async fn interactive(mut self, requests: Streaming<Bytes>) -> Result<Replies, Status> {
        let mut client = self.client(Instant::now() + HOLD_TIMEOUT).await?;
        client.ready().await.map_err(|error| Status::unknown(error.to_string()))?;
        let requests =
            stream::unfold(requests, async |mut requests| Some((next_input(&mut requests).await?, requests)));
        let cut = |status: Status| {
            if is_daemons_answer(&status) {
                without_metadata(&status)
            } else {
                Status::unknown("keeper's daemon was replaced; run the command again")
            }
        };
        let replies = client.streaming(Request::new(requests), self.path, RawCodec).await.map_err(cut)?;
        Ok(replies.into_inner().map(move |reply| reply.map_err(cut)).boxed())
    }

    /// Waits for a daemon.
    async fn client(&mut self, give_up_at: Instant) -> Result<Client, Status> {
        loop {
            let state = self.daemon.borrow_and_update().clone();
            let reason = match state {
                DaemonState::Attached(channel) => return Ok(client_of(channel)),
                DaemonState::Failed { reason, was_attached: false } => return Err(self.failure(reason)),
                DaemonState::Failed { reason, was_attached: true } => reason,
                DaemonState::Changing => "keeper's daemon does not start".into(),
            };
            if timeout_at(give_up_at, self.daemon.changed()).await.is_err() {
                return Err(self.failure(reason));
            }
        }
    }

    /// Usually the daemon changes. If only the connection broke, the same daemon is tried again.
    async fn until_retry(&mut self) {
        if timeout(RETRY_INTERVAL, self.daemon.changed()).await.is_ok() {
            self.daemon.mark_changed();
        }
    }

    fn failure(&self, reason: String) -> Status {
        if self.is("StartTask") {
            start_status(StartError::Transient(reason))
        } else {
            Status::failed_precondition(reason)
        }
    }
}

/// Nomad sends a command's input in pieces of 2 KiB. After the last one that is ready, a short pause lets the
/// next few reach the daemon in one write. It is over long before anybody types again.
async fn next_input(requests: &mut Streaming<Bytes>) -> Option<Bytes> {
    if let Some(ready) = requests.message().now_or_never() {
        return ready.ok()?;
    }
    sleep(Duration::from_millis(1)).await;
    requests.message().await.ok()?
}

fn client_of(channel: Channel) -> Client {
    Client::new(channel).max_decoding_message_size(LARGEST_MESSAGE)
}

/// Otherwise the connection broke, or the daemon is being replaced. Only the transport's errors have a source.
fn is_daemons_answer(status: &Status) -> bool {
    status.source().is_none()
        && !matches!(status.code(), Code::Unavailable | Code::Cancelled | Code::Internal)
}

fn without_metadata(status: &Status) -> Status {
    Status::with_details(status.code(), status.message(), Bytes::copy_from_slice(status.details()))
}

fn unhealthy(reason: String) -> Bytes {
    let health = HealthState::Unhealthy.into();
    FingerprintResponse { health, health_description: reason, ..Default::default() }.encode_to_vec().into()
}

/// Leaves messages as bytes, so that fields which only a later daemon knows reach it.
struct RawCodec;

impl Codec for RawCodec {
    type Encode = Bytes;
    type Decode = Bytes;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

/// Every task keeps a call open, and with it these buffers. They grow as needed.
fn small_buffers() -> tonic::codec::BufferSettings {
    tonic::codec::BufferSettings::new(128, 32 * 1024)
}

impl Encoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn encode(&mut self, message: Bytes, buffer: &mut EncodeBuf) -> Result<(), Status> {
        buffer.put(message);
        Ok(())
    }

    fn buffer_settings(&self) -> tonic::codec::BufferSettings {
        small_buffers()
    }
}

impl Decoder for RawCodec {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }

    fn buffer_settings(&self) -> tonic::codec::BufferSettings {
        small_buffers()
    }
}
