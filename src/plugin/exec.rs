//! `nomad alloc exec`: carrying a session's input and output over gRPC.

use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use tonic::{Status, Streaming};

use super::driver::Replies;
use super::wire::driver::{
    ExecTaskStreamingIoOperation as Io, ExecTaskStreamingRequest, ExecTaskStreamingResponse,
};
use super::{Service, convert};
use crate::task::{Output, Stream};

/// Ends a terminal's input, where there is nothing to close.
const CTRL_D: u8 = 4;
/// Nomad notices that a client has gone only when it has something to send to it.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub async fn stream(
    service: &Service,
    mut requests: Streaming<ExecTaskStreamingRequest>,
) -> Result<Replies<ExecTaskStreamingResponse>, Status> {
    let setup = requests.message().await?.and_then(|first| first.setup);
    let setup = setup.ok_or_else(|| Status::invalid_argument("the first message must name the command"))?;
    let mut session =
        service.task(&setup.task_id)?.exec(setup.command, setup.tty).await.map_err(convert::status)?;
    let feeding = Box::pin(feed(requests, session.take_input(), setup.tty));

    // When the client goes, this state is dropped, and the command is killed with it.
    let replies = stream::try_unfold(Some((session, feeding)), async |state| {
        let Some((mut session, mut feeding)) = state else { return Ok(None) };
        let (io, nothing) = (|data| Some(Io { data, close: false }), ExecTaskStreamingResponse::default());
        let output = tokio::select! {
            output = session.next() => output.map_err(convert::status)?,
            () = &mut feeding => return Ok(None),
            () = tokio::time::sleep(HEARTBEAT) => return Ok(Some((nothing, Some((session, feeding))))),
        };
        Ok(Some(match output {
            Output::Stdout(data) => {
                (ExecTaskStreamingResponse { stdout: io(data), ..nothing }, Some((session, feeding)))
            }
            Output::Stderr(data) => {
                (ExecTaskStreamingResponse { stderr: io(data), ..nothing }, Some((session, feeding)))
            }
            Output::Exit(exit) => (
                ExecTaskStreamingResponse {
                    exited: true,
                    result: Some(convert::exit_result(&exit)),
                    ..nothing
                },
                None,
            ),
        }))
    });
    Ok(replies.boxed())
}

/// Ends when the client has gone.
async fn feed(
    mut requests: Streaming<ExecTaskStreamingRequest>,
    mut input: Option<Stream>,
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
