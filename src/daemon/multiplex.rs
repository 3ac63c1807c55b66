//! Answering the driver calls that share one stream. `proto/multiplex.proto` says why they do.

use std::collections::HashMap;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use prost::Message;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Request, Response, Status, Streaming};

use super::driver::Service;
use crate::wire::driver::driver_server::Driver;
use crate::wire::google;
use crate::wire::keeper::call::Method;
use crate::wire::keeper::multiplex_server::Multiplex;
use crate::wire::keeper::reply::Outcome;
use crate::wire::keeper::{Call, Reply};

/// Room for a sample of every task, as they are all taken at one moment. Only a plugin that hangs fills it.
const QUEUED_REPLIES: usize = 16_384;

type Replies = mpsc::Sender<Result<Reply, Status>>;

#[tonic::async_trait]
impl Multiplex for Service {
    type CarryStream = ReceiverStream<Result<Reply, Status>>;

    async fn carry(&self, calls: Request<Streaming<Call>>) -> Result<Response<Self::CarryStream>, Status> {
        let (sender, receiver) = mpsc::channel(QUEUED_REPLIES);
        self.0.host.background.spawn(serve_calls(self.clone(), calls.into_inner(), sender));
        Ok(Response::new(ReceiverStream::new(receiver)))
    }
}

/// Each call runs on its own, so that none waits for another. They all end when this does.
async fn serve_calls(driver: Service, mut calls: Streaming<Call>, replies: Replies) {
    let mut open = HashMap::new();
    while let Ok(Some(Call { id, method })) = calls.message().await {
        if let Some(method) = method {
            let call = OpenCall { id, driver: driver.clone(), replies: replies.clone() };
            open.insert(id, AbortOnDropHandle::new(tokio::spawn(call.serve(method))));
        } else {
            open.remove(&id);
        }
    }
}

struct OpenCall {
    id: u64,
    driver: Service,
    replies: Replies,
}

impl OpenCall {
    async fn serve(self, method: Method) {
        let answered = match method {
            Method::WaitTask(request) => self.wait_task(request).await,
            Method::TaskStats(request) => self.task_stats(request).await,
        };
        let Err(status) = answered else { return };
        // UNAVAILABLE means that this daemon stops. The stream then ends, and the next daemon gets the call.
        if status.code() != Code::Unavailable {
            let (code, message) = (status.code().into(), status.message().to_owned());
            self.send_last(Outcome::Error(google::rpc::Status { code, message, details: Vec::new() })).await;
        }
    }

    async fn wait_task(&self, request: Vec<u8>) -> Result<(), Status> {
        let exit = self.driver.wait_task(decode(request)?).await?.into_inner().encode_to_vec();
        self.send_last(Outcome::Message(exit)).await;
        Ok(())
    }

    async fn task_stats(&self, request: Vec<u8>) -> Result<(), Status> {
        let mut samples = self.driver.task_stats(decode(request)?).await?.into_inner();
        while let Some(sample) = samples.try_next().await? {
            // A sample that finds no room is dropped, as it would be out of date when it arrived.
            let _ = self.replies.try_send(Ok(self.reply(Outcome::Message(sample.encode_to_vec()))));
        }
        Ok(())
    }

    /// Waits for room. The wait is boxed, or it would add to the size of every open call.
    fn send_last(&self, outcome: Outcome) -> BoxFuture<'_, ()> {
        Box::pin(async {
            // It fails if the plugin has gone, and then nobody waits for the reply.
            let _ = self.replies.send(Ok(self.reply(outcome))).await;
        })
    }

    fn reply(&self, outcome: Outcome) -> Reply {
        Reply { id: self.id, outcome: Some(outcome) }
    }
}

fn decode<T: Message + Default>(request: Vec<u8>) -> Result<Request<T>, Status> {
    match T::decode(&request[..]) {
        Ok(request) => Ok(Request::new(request)),
        Err(error) => Err(Status::invalid_argument(error.to_string())),
    }
}
