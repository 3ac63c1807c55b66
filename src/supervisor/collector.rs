//! Moving a task's output from its pipe into rotated files.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, splice};

use super::rotation::Rotator;

const CHUNK: usize = 256 * 1024;
/// Less than this is a trickle.
const BULK: usize = 32 * 1024;
/// So that a task that logs much goes on writing while we do. A pipe takes memory only for what is in it.
const PIPE_SIZE: usize = 4 * CHUNK;
/// About the most that a task can write into a pipe.
const BYTES_A_MICROSECOND: usize = 4000;

pub struct Collector {
    pipe: PipeReader,
    /// Bulk passes through here uncopied. A pipe is locked while it is spliced into a file, and the
    /// task's own must stay free for it to write.
    relay: Option<(PipeReader, PipeWriter)>,
    /// Too short for any task to fill its pipe.
    pause: Duration,
    pub rotator: Rotator,
}

impl Collector {
    /// Also returns the end that the task writes to.
    pub fn new(rotator: Rotator) -> io::Result<(Self, OwnedFd)> {
        let (pipe, task_end) = pipe_of(PIPE_SIZE)?;
        let pause = Duration::from_micros((fcntl_getpipe_size(&pipe)? / BYTES_A_MICROSECOND) as u64);
        Ok((Self { pipe, relay: None, pause, rotator }, task_end.into()))
    }

    pub fn source(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    /// Moves one chunk, and returns whether there was any.
    pub fn collect(&mut self) -> bool {
        let waiting = rustix::io::ioctl_fionread(&self.pipe).map_or(CHUNK, |bytes| CHUNK.min(bytes as usize));
        let is_bulk = waiting >= BULK && self.rotator.fits_unscanned(waiting);
        if is_bulk && self.relay.is_none() {
            self.relay = pipe_of(CHUNK).ok();
        }
        if is_bulk && let Some((outlet, inlet)) = &self.relay {
            let length = splice(&self.pipe, None, inlet, None, waiting, SpliceFlags::NONBLOCK).unwrap_or(0);
            self.rotator.write_from(outlet.take(length as u64));
            return length > 0;
        }
        let mut lines = vec![0; waiting];
        let length = self.pipe.read(&mut lines).unwrap_or(0);
        self.rotator.write(&lines[..length]);
        // Waking us for each line would cost a task more than writing it.
        if (1..BULK).contains(&length) {
            std::thread::sleep(self.pause);
        }
        length > 0
    }
}

/// Reading it never blocks.
fn pipe_of(size: usize) -> io::Result<(PipeReader, PipeWriter)> {
    let (reader, writer) = pipe_with(PipeFlags::CLOEXEC)?;
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    // Any other user has a quota of pipe sizes, past which all of its new pipes are tiny.
    if rustix::process::geteuid().is_root() {
        let _ = fcntl_setpipe_size(&reader, size);
    }
    Ok((reader.into(), writer.into()))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io::Write;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::dir::Dir;

    fn collector(dir: &std::path::Path, largest: u64) -> (Collector, File) {
        let rotator = Rotator::open(Dir::open(dir).unwrap(), "t".into(), largest, 99, true).unwrap();
        let (collector, task_end) = Collector::new(rotator).unwrap();
        (collector, task_end.into())
    }

    proptest! {
            #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

            #[test]
            fn trickle_and_bulk_keep_their_order(bursts in vec(prop_oneof![1..9usize, 4000..7000usize], 1..40)) {
                let scratch = tempfile::tempdir().unwrap();
                let (mut collector, mut task) = collector(scratch.path(), 200_000);
                let mut numbers = 0..;
    let mut output = String::new();
                for lines in bursts {
                    let burst: String = numbers.by_ref().take(lines).map(|n| format!("{n:08}\n")).collect();
                    task.write_all(burst.as_bytes()).unwrap();
                    output += &burst;
                    while collector.collect() {}
                }
                let files = (0..).map_while(|n| fs::read_to_string(scratch.path().join(format!("t.{n}"))).ok());
                let files = Vec::from_iter(files);
                prop_assert!(files.concat() == output);
                prop_assert!(files.iter().all(|file| file.len() <= 200_000 && file.len() % 9 == 0));
            }
        }

    #[test]
    fn a_file_that_was_truncated_gets_no_hole() {
        let scratch = tempfile::tempdir().unwrap();
        let (mut collector, mut task) = collector(scratch.path(), 1 << 20);
        for length in [BULK, BULK, 1, 1] {
            fs::write(scratch.path().join("t.0"), "").unwrap();
            task.write_all(&vec![b'x'; length]).unwrap();
            assert!(collector.collect());
            assert!(fs::read(scratch.path().join("t.0")).unwrap() == vec![b'x'; length]);
        }
    }
}
