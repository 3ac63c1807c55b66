//! Where a task's standard output and error go.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, fcntl_setpipe_size, pipe_with};

use super::Logs;
use super::rotation::Rotator;
use crate::dir::Dir;
use crate::sys::path_of;

const CHUNK: u64 = 256 * 1024;
/// So that a task that logs much goes on writing while we do. A pipe takes memory only for what is in it.
const PIPE_SIZE: usize = 1024 * 1024;

pub struct Stream {
    /// Held for as long as we live, so that a restart of the process does not end the stream.
    task_end: File,
    sink: Sink,
}

enum Sink {
    Nowhere,
    /// We count as a reader too, so a task waits for a logmon that is away and gets no SIGPIPE.
    Logmon(File),
    Files {
        pipe: File,
        rotator: Rotator,
        fifo_name: String,
    },
}

impl Stream {
    pub fn open(logs: &Logs, stream: &str) -> Result<Self> {
        if logs.is_disabled {
            return Ok(Self {
                task_end: File::options().write(true).open("/dev/null")?,
                sink: Sink::Nowhere,
            });
        }
        let dir = Dir::open(&logs.alloc_dir)?.enter("alloc/logs")?;
        let name = format!("{}.{stream}", logs.task);
        let fifo_name = format!(".{name}.fifo");
        let Some(rotation) = logs.rotation else {
            let fifo = dir.open_fifo(&fifo_name, OFlags::RDWR).context("cannot reach Nomad's logmon")?;
            return Ok(Self {
                task_end: File::options().write(true).open(path_of(&fifo))?,
                sink: Sink::Logmon(fifo),
            });
        };
        let (pipe, task_end) = pipe_with(PipeFlags::CLOEXEC)?;
        fcntl_setfl(&pipe, OFlags::NONBLOCK)?;
        // Any other user has a quota of pipe sizes, past which all of its new pipes are tiny.
        if rustix::process::geteuid().is_root() {
            let _ = fcntl_setpipe_size(&pipe, PIPE_SIZE);
        }
        let largest = u64::from(rotation.max_file_size.get()) << 20;
        // A FIFO means that logmon served the run before, and it may have yet to write that one's last lines.
        let may_append = !dir.has(&fifo_name);
        dir.remove(&fifo_name);
        let rotator = Rotator::open(dir, name, largest, rotation.max_files.get().into(), may_append)?;
        Ok(Self { task_end: task_end.into(), sink: Sink::Files { pipe: pipe.into(), rotator, fifo_name } })
    }

    pub fn task_end(&self) -> BorrowedFd<'_> {
        self.task_end.as_fd()
    }

    pub fn is_disabled(&self) -> bool {
        matches!(self.sink, Sink::Nowhere)
    }

    /// When this is readable, call [`Self::collect`].
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        if let Sink::Files { pipe, .. } = &self.sink { Some(pipe.as_fd()) } else { None }
    }

    /// Moves one chunk, and returns whether there was any. `buffer` grows only for a task that logs much.
    pub fn collect(&mut self, buffer: &mut Vec<u8>) -> bool {
        let Sink::Files { pipe, rotator, .. } = &mut self.sink else { return false };
        buffer.resize(rustix::io::ioctl_fionread(&*pipe).unwrap_or(CHUNK).min(CHUNK) as usize, 0);
        let length = pipe.read(buffer).unwrap_or(0);
        rotator.write(&buffer[..length]);
        length > 0
    }

    /// Sees the last lines to their file, once no process is left to write.
    pub fn finish(mut self) {
        let mut buffer = Vec::new();
        while self.collect(&mut buffer) {}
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
            Sink::Files { rotator, fifo_name, .. } => _ = rotator.dir().open_fifo(fifo_name, OFlags::WRONLY),
        }
    }
}
