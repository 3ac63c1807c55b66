//! A check that is repeated in the background while a test injects faults.

use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crate::support::*;

pub struct Probe {
    name: String,
    /// Dropping it ends the thread, also when the test fails.
    stop: Sender<()>,
    thread: JoinHandle<Tally>,
}

#[derive(Default)]
struct Tally {
    calls: usize,
    slowest: Duration,
    failures: Vec<String>,
}

impl Probe {
    /// Waits for the check to pass once. From then on every failure counts.
    #[track_caller]
    pub fn start(
        name: &str,
        period: Duration,
        check: impl Fn() -> Result<(), String> + Send + 'static,
    ) -> Self {
        watch(&check, Result::is_ok).unwrap();
        let (stop, stopped) = channel();
        let thread = std::thread::spawn(move || {
            let mut tally = Tally::default();
            let start = Instant::now();
            loop {
                let began = Instant::now();
                if let Err(failure) = check() {
                    tally.failures.push(format!("after {:.1?}: {failure}", start.elapsed()));
                }
                tally.calls += 1;
                tally.slowest = tally.slowest.max(began.elapsed());
                let rest = period.saturating_sub(began.elapsed());
                if stopped.recv_timeout(rest) == Err(RecvTimeoutError::Disconnected) {
                    return tally;
                }
            }
        });
        Self { name: name.into(), stop, thread }
    }

    /// Returns the first few failures.
    pub fn finish(self) -> Vec<String> {
        let Self { name, stop, thread } = self;
        drop(stop);
        let Tally { calls, slowest, failures } = thread.join().unwrap();
        println!("{name}: {} of {calls} probes failed, and the slowest took {slowest:.0?}", failures.len());
        failures.iter().take(5).map(|failure| format!("{name}, {failure}")).collect()
    }
}

/// Passes if the request succeeds and its reply has the fragment in it.
pub fn answers(request: reqwest::blocking::RequestBuilder, fragment: &str) -> Result<(), String> {
    let reply = request.send().map_err(|error| format!("{error:?}"))?;
    let status = reply.status();
    let body = reply.text().map_err(|error| format!("{error:?}"))?;
    if status == 200 && body.contains(fragment) { Ok(()) } else { Err(format!("{status}: {body:.300}")) }
}
