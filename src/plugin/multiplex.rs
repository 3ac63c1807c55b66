//! Carrying the calls that last as long as their task to each daemon, on one stream. They never give up on a
//! daemon, since Nomad takes any failure of WaitTask for the task's end.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_channel::mpsc;
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::Status;
use tonic::transport::Channel;

use super::session::{DaemonState, RETRY_INTERVAL};
use crate::wire::keeper::call::Method;
use crate::wire::keeper::multiplex_client::MultiplexClient;
use crate::wire::keeper::reply::Outcome;
use crate::wire::keeper::{Call, Reply};

#[derive(Default)]
pub struct Multiplexer(Mutex<Calls>);

#[derive(Default)]
struct Calls {
    last_id: u64,
    open: HashMap<u64, OpenCall>,
    to_daemon: Option<mpsc::UnboundedSender<Call>>,
}

struct OpenCall {
    method: Method,
    to_nomad: mpsc::Sender<Result<Bytes, Status>>,
}

impl Multiplexer {
    /// The call stays open until its replies are dropped.
    pub fn open(self: Arc<Self>, method: Method) -> Replies {
        // It has room for one reply, and takes a fraction of the memory of Tokio's channel.
        let (to_nomad, receiver) = mpsc::channel(0);
        let id = self.0.lock().add(OpenCall { method, to_nomad });
        Replies { id, receiver, multiplexer: self }
    }

    pub async fn run(self: Arc<Self>, mut daemon: watch::Receiver<DaemonState>) -> Infallible {
        loop {
            let state = daemon.borrow_and_update().clone();
            if let DaemonState::Attached(channel) = state {
                let _ = self.carry(channel).await;
                self.0.lock().to_daemon = None;
                let _ = timeout(RETRY_INTERVAL, daemon.changed()).await;
            } else {
                daemon.changed().await.expect("the sessions last as long as the plugin");
            }
        }
    }

    /// Ends when the daemon stops, or the connection breaks.
    async fn carry(&self, channel: Channel) -> Result<(), Status> {
        let calls = self.0.lock().new_stream();
        let mut replies = MultiplexClient::new(channel).carry(calls).await?.into_inner();
        while let Some(reply) = replies.message().await? {
            self.0.lock().deliver(reply);
        }
        Ok(())
    }
}

impl Calls {
    fn add(&mut self, call: OpenCall) -> u64 {
        self.last_id += 1;
        self.send(Call { id: self.last_id, method: Some(call.method.clone()) });
        self.open.insert(self.last_id, call);
        self.last_id
    }

    fn close(&mut self, id: u64) {
        if self.open.remove(&id).is_some() {
            self.send(Call { id, method: None });
        }
    }

    /// What is lost here does not matter, since the next stream begins with all open calls.
    fn send(&self, call: Call) {
        if let Some(to_daemon) = &self.to_daemon {
            let _ = to_daemon.unbounded_send(call);
        }
    }

    fn new_stream(&mut self) -> mpsc::UnboundedReceiver<Call> {
        let (sender, receiver) = mpsc::unbounded();
        self.to_daemon = Some(sender);
        for (id, call) in &self.open {
            self.send(Call { id: *id, method: Some(call.method.clone()) });
        }
        receiver
    }

    /// It never waits for Nomad, so that a call which is not read holds up no other. Such a call misses samples.
    /// An exit is the only reply of its call, so there is always room for it.
    fn deliver(&mut self, Reply { id, outcome }: Reply) {
        let Some(call) = self.open.get_mut(&id) else { return };
        match outcome {
            Some(Outcome::Message(message)) => _ = call.to_nomad.try_send(Ok(message.into())),
            Some(Outcome::Error(error)) => {
                let _ = call.to_nomad.try_send(Err(Status::new(error.code.into(), error.message)));
                self.close(id);
            }
            // A later daemon may say more than we understand.
            None => {}
        }
    }
}

pub struct Replies {
    id: u64,
    receiver: mpsc::Receiver<Result<Bytes, Status>>,
    multiplexer: Arc<Multiplexer>,
}

impl Stream for Replies {
    type Item = Result<Bytes, Status>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        self.receiver.poll_next_unpin(context)
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.multiplexer.0.lock().close(self.id);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use prost::Message;
    use tonic::Code;

    use super::*;
    use crate::wire::google;

    fn ready<T>(stream: &mut (impl Stream<Item = T> + Unpin)) -> Vec<T> {
        std::iter::from_fn(|| stream.next().now_or_never().flatten()).collect()
    }

    fn message(id: u64, text: &str) -> Reply {
        Reply { id, outcome: Some(Outcome::Message(text.into())) }
    }

    #[test]
    fn each_daemon_gets_the_calls_that_are_open_and_hears_of_their_end() {
        let multiplexer = Arc::new(Multiplexer::default());
        let wait = |task: &str| Method::WaitTask(task.into());
        drop(multiplexer.clone().open(wait("gone")));
        let early = multiplexer.clone().open(wait("early"));

        let mut first = multiplexer.0.lock().new_stream();
        let _late = multiplexer.clone().open(wait("late"));
        drop(early);
        let late = Call { id: 3, method: Some(wait("late")) };
        let expected =
            [Call { id: 2, method: Some(wait("early")) }, late.clone(), Call { id: 2, method: None }];
        assert_eq!(ready(&mut first), expected);

        let mut second = multiplexer.0.lock().new_stream();
        assert_eq!(ready(&mut second), [late]);
    }

    #[test]
    fn statistics_that_nobody_reads_neither_pile_up_nor_delay_an_exit() {
        let multiplexer = Arc::new(Multiplexer::default());
        let mut unread = multiplexer.clone().open(Method::TaskStats(Vec::new()));
        let mut wait = multiplexer.clone().open(Method::WaitTask(Vec::new()));
        for _ in 0..1000 {
            multiplexer.0.lock().deliver(message(unread.id, "sample"));
        }
        multiplexer.0.lock().deliver(message(wait.id, "exit"));

        assert_eq!(ready(&mut wait).remove(0).unwrap(), "exit");
        assert_eq!(ready(&mut unread).len(), 1);
        multiplexer.0.lock().deliver(message(unread.id, "later"));
        assert_eq!(ready(&mut unread).remove(0).unwrap(), "later");
    }

    #[test]
    fn an_error_ends_its_call() {
        let multiplexer = Arc::new(Multiplexer::default());
        let mut wait = multiplexer.clone().open(Method::WaitTask(Vec::new()));
        let error = google::rpc::Status { code: Code::NotFound.into(), ..Default::default() };
        multiplexer.0.lock().deliver(Reply { id: wait.id, outcome: Some(Outcome::Error(error)) });

        assert_eq!(ready(&mut wait).remove(0).unwrap_err().code(), Code::NotFound);
        assert_eq!(ready(&mut multiplexer.0.lock().new_stream()), []);
    }

    #[test]
    fn released_messages_keep_their_encoding() {
        let call = |method| Call { id: 1, method: Some(method) }.encode_to_vec();
        assert_eq!(call(Method::WaitTask("w".into())), b"\x08\x01\x12\x01w");
        assert_eq!(call(Method::TaskStats("s".into())), b"\x08\x01\x1a\x01s");
        assert_eq!(message(1, "m").encode_to_vec(), b"\x08\x01\x12\x01m");
        let error = google::rpc::Status { code: 5, ..Default::default() };
        assert_eq!(
            Reply { id: 1, outcome: Some(Outcome::Error(error)) }.encode_to_vec(),
            b"\x08\x01\x1a\x02\x08\x05"
        );
    }
}
