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

pub fn stream(
    mut session: Session,
    requests: Streaming<ExecTaskStreamingRequest>,
    is_terminal: bool,
) -> impl Stream<Item = Result<ExecTaskStreamingResponse, Status>> {
    let feeding = Box::pin(feed(requests, session.take_input(), is_terminal));
    // When the client goes, this state is dropped, and the command is killed with it.
    stream::try_unfold(Some((session, feeding)), async |state| {
        let Some((mut session, mut feeding)) = state else { return Ok(None) };
        let mut reply = ExecTaskStreamingResponse::default();
        tokio::select! {
            output = session.next() => match output.map_err(convert::status)? {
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
        Ok(Some((reply, Some((session, feeding)))))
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
