//! Where a task's standard output and error go.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::OFlags;
use rustix::pipe::{SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, splice};

use super::Logs;
use super::rotation::Rotator;
use crate::dir::Dir;
use crate::sys::path_of;

const CHUNK: usize = 256 * 1024;
/// So that a task that logs much goes on writing while we do. A pipe takes memory only for what is in it.
const PIPE_SIZE: usize = 4 * CHUNK;
/// The most that a task can write into a pipe, about.
const BYTES_A_MICROSECOND: usize = 4000;

pub struct Stream {
    /// Held for as long as we live, so that a restart of the process does not end the stream.
    task_end: OwnedFd,
    sink: Sink,
}

enum Sink {
    Nowhere,
    /// We count as a reader too, so a task waits for a logmon that is away and gets no SIGPIPE.
    Logmon(File),
    Files(Collector),
}

struct Collector {
    pipe: PipeReader,
    /// Output passes through here uncopied. A pipe is locked while it is spliced into a file, and
    /// the task's own must stay free for it to write.
    relay: (PipeReader, PipeWriter),
    /// Short enough that no task fills its pipe meanwhile.
    pause: Duration,
    rotator: Rotator,
    fifo_name: String,
}

impl Stream {
    pub fn open(logs: &Logs, stream: &str) -> Result<Self> {
        if logs.is_disabled {
            return Ok(Self {
                task_end: File::options().write(true).open("/dev/null")?.into(),
                sink: Sink::Nowhere,
            });
        }
        let dir = Dir::open(&logs.alloc_dir)?.enter("alloc/logs")?;
        let name = format!("{}.{stream}", logs.task);
        let fifo_name = format!(".{name}.fifo");
        let Some(rotation) = logs.rotation else {
            let fifo = dir.open_fifo(&fifo_name, OFlags::RDWR).context("cannot reach Nomad's logmon")?;
            return Ok(Self {
                task_end: File::options().write(true).open(path_of(&fifo))?.into(),
                sink: Sink::Logmon(fifo),
            });
        };
        let ((pipe, task_end), relay) = (io::pipe()?, io::pipe()?);
        // Any other user has a quota of pipe sizes, past which all of its new pipes are tiny.
        if rustix::process::geteuid().is_root() {
            let _ = fcntl_setpipe_size(&pipe, PIPE_SIZE).and(fcntl_setpipe_size(&relay.0, CHUNK));
        }
        let pause = Duration::from_micros((fcntl_getpipe_size(&pipe)? / BYTES_A_MICROSECOND) as u64);
        let largest = u64::from(rotation.max_file_size.get()) << 20;
        // A FIFO means that logmon served the run before, and it may have yet to write that one's last lines.
        let may_append = !dir.has(&fifo_name);
        dir.remove(&fifo_name);
        let rotator = Rotator::open(dir, name, largest, rotation.max_files.get().into(), may_append)?;
        let sink = Sink::Files(Collector { pipe, relay, pause, rotator, fifo_name });
        Ok(Self { task_end: task_end.into(), sink })
    }

    pub fn task_end(&self) -> BorrowedFd<'_> {
        self.task_end.as_fd()
    }

    pub fn is_disabled(&self) -> bool {
        matches!(self.sink, Sink::Nowhere)
    }

    /// When this is readable, call [`Self::collect`].
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        if let Sink::Files(collector) = &self.sink { Some(collector.pipe.as_fd()) } else { None }
    }

    /// Moves one chunk, and returns whether there was any.
    pub fn collect(&mut self) -> bool {
        let Sink::Files(Collector { pipe, relay, pause, rotator, .. }) = &mut self.sink else { return false };
        let length = splice(pipe, None, &relay.1, None, CHUNK, SpliceFlags::NONBLOCK).unwrap_or(0);
        if length == 0 {
            return false;
        }
        rotator.pour(&mut (&relay.0).take(length as u64));
        // Waking us for each line would cost a task more than writing it.
        if length < CHUNK / 16 {
            std::thread::sleep(*pause);
        }
        true
    }

    /// Sees the last lines to their file, once no process is left to write.
    pub fn finish(mut self) {
        while self.collect() {}
        match &self.sink {
            Sink::Nowhere => {}
            // What is in a FIFO is lost if we close it before logmon has opened it.
            Sink::Logmon(fifo) => {
                for _ in
                    (0..2500).take_while(|_| rustix::io::ioctl_fionread(fifo).is_ok_and(|unread| unread > 0))
                {
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            // If log_collection was changed under us, a logmon waits here with an old file open. Ending
            // its stream makes Nomad start a fresh one for the next run.
            Sink::Files(Collector { rotator, fifo_name, .. }) => {
                _ = rotator.dir().open_fifo(fifo_name, OFlags::WRONLY)
            }
        }
    }
}
