//! `nomad alloc exec`: carrying a session's input and output over gRPC.

use std::time::Duration;

use futures_util::stream::{self, Stream};
use tonic::{Status, Streaming};

use super::convert;
use crate::task::{ExecPipe, Output, Session};
use crate::wire::driver::{
    ExecTaskStreamingIoOperation as Io, ExecTaskStreamingRequest, ExecTaskStreamingResponse,
};

/// Ends a terminal's input, where there is nothing to close.
const CTRL_D: u8 = 4;
/// Nomad notices that a client has gone only when it has something to send to it.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// Nomad spends far more on a message than on its bytes. So a command that writes much, in pieces below this size,
/// is given a moment to write more before we read again.
const SMALL_PIECE: usize = 16 * 1024;
const GATHERING_AFTER: usize = 64 * 1024;
const GATHERING_PAUSE: Duration = Duration::from_millis(1);

/// The sizes of a command's output so far.
#[derive(Default)]
struct Sent {
    total: usize,
    last: usize,
}

pub fn stream(
    mut session: Session,
    requests: Streaming<ExecTaskStreamingRequest>,
    is_terminal: bool,
) -> impl Stream<Item = Result<ExecTaskStreamingResponse, Status>> {
    let feeding = Box::pin(feed(requests, session.take_input(), is_terminal));
    // When the client goes, this state is dropped, and the command is killed with it.
    stream::try_unfold(Some((session, feeding, Sent::default())), move |state| async move {
        let Some((mut session, mut feeding, sent)) = state else { return Ok(None) };
        let next_output = async {
            // A terminal holds too little to gather anything, so a pause would only slow it down.
            if !is_terminal && sent.total > GATHERING_AFTER && sent.last < SMALL_PIECE {
                tokio::time::sleep(GATHERING_PAUSE).await;
            }
            session.next().await
        };
        let mut reply = ExecTaskStreamingResponse::default();
        tokio::select! {
            output = next_output => match output.map_err(convert::status)? {
                Output::Stdout(data) => reply.stdout = Some(Io { data, close: false }),
                Output::Stderr(data) => reply.stderr = Some(Io { data, close: false }),
                Output::Exit(exit) => {
                    reply.exited = true;
                    reply.result = Some(convert::exit_result(&exit));
                    return Ok(Some((reply, None)));
                }
            },
            () = &mut feeding => return Ok(None),
            () = tokio::time::sleep(HEARTBEAT) => {}
        }
        let last = reply.stdout.iter().chain(&reply.stderr).map(|io| io.data.len()).sum();
        let sent = Sent { total: sent.total + last, last };
        Ok(Some((reply, Some((session, feeding, sent)))))
    })
}

/// Ends when the client has gone.
async fn feed(
    mut requests: Streaming<ExecTaskStreamingRequest>,
    mut input: Option<ExecPipe>,
    is_terminal: bool,
) {
    while let Ok(Some(request)) = requests.message().await {
        let Some(stream) = &input else { continue };
        if let Some(size) = request.tty_size {
            stream.resize(
                size.height.try_into().unwrap_or_default(),
                size.width.try_into().unwrap_or_default(),
            );
        }
        let Io { data, close } = request.stdin.unwrap_or_default();
        // A command is free to stop reading.
        let _ = stream.write(&data).await;
        match (close, is_terminal) {
            (true, true) => _ = stream.write(&[CTRL_D]).await,
            (true, false) => input = None,
            (false, _) => {}
        }
    }
}
