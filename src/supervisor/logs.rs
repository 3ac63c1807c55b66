//! Where a task's standard output and error go.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::OFlags;

use super::collector::Collector;
use super::protocol::Logs;
use super::rotation::Rotator;
use crate::dir::Dir;
use crate::sys::path_of;

pub struct LogStream {
    /// Held for as long as we live, so that a restart of the process does not end the stream.
    task_end: OwnedFd,
    sink: Sink,
}

enum Sink {
    Nowhere,
    /// We count as a reader too, so a task waits for a logmon that is away and gets no SIGPIPE.
    Logmon(File),
    Files {
        collector: Collector,
        fifo_name: String,
    },
}

impl LogStream {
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
        let largest = u64::from(rotation.max_file_size.get()) << 20;
        // A FIFO means that logmon served the run before, and it may have yet to write that one's last lines.
        let may_append = !dir.has(&fifo_name);
        dir.remove(&fifo_name);
        let rotator = Rotator::open(dir, name, largest, rotation.max_files.get().into(), may_append)?;
        let (collector, task_end) = Collector::new(rotator)?;
        Ok(Self { task_end, sink: Sink::Files { collector, fifo_name } })
    }

    pub fn task_end(&self) -> BorrowedFd<'_> {
        self.task_end.as_fd()
    }

    pub fn is_disabled(&self) -> bool {
        matches!(self.sink, Sink::Nowhere)
    }

    /// When this is readable, call [`Self::collect`].
    pub fn source(&self) -> Option<BorrowedFd<'_>> {
        if let Sink::Files { collector, .. } = &self.sink { Some(collector.source()) } else { None }
    }

    /// Moves one chunk, and returns whether there was any.
    pub fn collect(&mut self) -> bool {
        if let Sink::Files { collector, .. } = &mut self.sink { collector.collect() } else { false }
    }

    /// Sees the last lines to their file, once no process is left to write.
    pub fn finish(mut self) {
        while self.collect() {}
        match &self.sink {
            Sink::Nowhere => {}
            // What is in a FIFO is lost if we close it before logmon has opened it.
            Sink::Logmon(fifo) => {
                for _ in 0..2500 {
                    let unread = rustix::io::ioctl_fionread(fifo).unwrap_or(0);
                    if unread == 0 {
                        break;
                    }
                    std::thread::sleep(Duration::from_millis(2));
                }
            }
            // If log_collection was changed under us, a logmon waits here with an old file open. Ending
            // its stream makes Nomad start a fresh one for the next run.
            Sink::Files { collector, fifo_name } => {
                _ = collector.rotator.dir().open_fifo(fifo_name, OFlags::WRONLY)
            }
        }
    }
}
