//! A command that runs inside a task: for `nomad alloc exec`, a script check or a `change_script`.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::supervisor_client::{ANSWER_TIMEOUT, Connection, SupervisorClient};
use crate::supervisor::{Exit, Reply, Request, Variables};

const CHUNK: usize = 64 * 1024;
/// What two pipes can hold. Anything more after the exit comes from a daemon, which may never stop.
const LEFT_AT_EXIT: usize = 2 << 20;
/// As much of a script's output as Nomad's own drivers keep.
const KEPT_OUTPUT: usize = 4096;

/// Dropping it kills the command and everything in its session.
pub struct Session {
    connection: Connection,
    input: Option<ExecPipe>,
    /// Standard output and error, until each ends. A terminal has only the first.
    outputs: [Option<ExecPipe>; 2],
    exit: Option<Exit>,
    read_since_exit: usize,
}

/// A pipe or a terminal.
#[derive(Clone)]
pub struct ExecPipe(Arc<AsyncFd<OwnedFd>>);

pub enum Output {
    Stdout(Vec<u8>),
    Stderr(Vec<u8>),
    /// Comes last.
    Exit(Exit),
}

impl Session {
    /// `None` if the task is not running.
    pub(super) async fn open(
        supervisor: &SupervisorClient,
        argv: Vec<String>,
        tty: bool,
        variables: Variables,
    ) -> Result<Option<Self>> {
        let Some(connection) = supervisor.send(&Request::Exec { argv, tty, variables })? else {
            return Ok(None);
        };
        let Some((_, ends)) = connection.next_within(ANSWER_TIMEOUT).await? else { return Ok(None) };
        let (input, outputs) = match &ends.into_iter().map(ExecPipe::new).collect::<io::Result<Vec<_>>>()?[..]
        {
            [terminal] => (terminal.clone(), [Some(terminal.clone()), None]),
            [stdin, stdout, stderr] => (stdin.clone(), [Some(stdout.clone()), Some(stderr.clone())]),
            _ => bail!("the daemon has too many open files"),
        };
        Ok(Some(Self { connection, input: Some(input), outputs, exit: None, read_since_exit: 0 }))
    }

    pub fn take_input(&mut self) -> Option<ExecPipe> {
        self.input.take()
    }

    pub async fn next(&mut self) -> Result<Output> {
        loop {
            let is_over = self.exit.is_some();
            let read = async |index: usize| match &self.outputs[index] {
                Some(stream) => stream.read(is_over).await,
                None => std::future::pending().await,
            };
            if let (Some(exit), [None, None]) = (&self.exit, &self.outputs) {
                return Ok(Output::Exit(exit.clone()));
            }
            let (index, data) = tokio::select! {
                data = read(0) => (0, data),
                data = read(1) => (1, data),
                reply = self.connection.next(), if !is_over => {
                    let Some((Reply::Exited(exit), _)) = reply? else { bail!("the task has ended") };
                    self.exit = Some(exit);
                    continue;
                }
            };
            if is_over && let Some(data) = &data {
                self.read_since_exit += data.len();
            }
            match data {
                Some(data) if self.read_since_exit <= LEFT_AT_EXIT => {
                    return Ok(if index == 0 { Output::Stdout(data) } else { Output::Stderr(data) });
                }
                _ => self.outputs[index] = None,
            }
        }
    }

    /// Runs to the end with no input, and returns the last of both outputs.
    pub async fn finish(mut self, timeout: Duration) -> Result<(Exit, Vec<u8>)> {
        self.input = None;
        let mut output = Vec::new();
        let run = async {
            loop {
                match self.next().await? {
                    Output::Stdout(data) | Output::Stderr(data) => output.extend(data),
                    Output::Exit(exit) => return anyhow::Ok(exit),
                }
                output.drain(..output.len().saturating_sub(KEPT_OUTPUT));
            }
        };
        let exit = tokio::time::timeout(timeout, run).await.ok();
        Ok((exit.with_context(|| format!("it was killed at its timeout of {timeout:?}"))??, output))
    }
}

impl ExecPipe {
    fn new(fd: OwnedFd) -> io::Result<Self> {
        fcntl_setfl(&fd, OFlags::NONBLOCK)?;
        Ok(Self(Arc::new(crate::sys::async_fd(fd)?)))
    }

    /// `None` at the end. Once the command `is_over` we do not wait: a daemon it left may hold the other end.
    async fn read(&self, is_over: bool) -> Option<Vec<u8>> {
        let read = |fd: &OwnedFd| {
            let mut data = Vec::with_capacity(CHUNK);
            rustix::io::read(fd, rustix::buffer::spare_capacity(&mut data))?;
            Ok(data)
        };
        let data =
            if is_over { read(self.0.get_ref()) } else { self.0.async_io(Interest::READABLE, read).await };
        data.ok().filter(|data| !data.is_empty())
    }

    pub async fn write(&self, mut data: &[u8]) -> io::Result<()> {
        while !data.is_empty() {
            data =
                &data[self.0.async_io(Interest::WRITABLE, |fd| Ok(rustix::io::write(fd, data)?)).await?..];
        }
        Ok(())
    }

    /// Does nothing to a pipe.
    pub fn resize(&self, rows: u16, columns: u16) {
        let _ = tcsetwinsize(
            self.0.get_ref(),
            Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 },
        );
    }
}
