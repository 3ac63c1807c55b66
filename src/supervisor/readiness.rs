//! Waiting for several descriptors at once.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Says for each source whether it can be read or has been closed. It may return early with none.
pub fn wait_readable(sources: &[BorrowedFd], timeout: Option<Duration>) -> Vec<bool> {
    let mut polled: Vec<_> = sources.iter().map(|fd| PollFd::new(*fd, PollFlags::POLLIN)).collect();
    let timeout = match timeout {
        // `poll` counts whole milliseconds. Rounded down, the last one would be a busy loop.
        Some(wait) => PollTimeout::try_from(wait.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX),
        None => PollTimeout::NONE,
    };
    let _ = poll(&mut polled, timeout);
    polled.iter().map(|fd| fd.any() == Some(true)).collect()
}
