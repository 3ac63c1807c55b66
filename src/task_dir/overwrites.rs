//! Noticing that Nomad has written its own token over ours, as it does at each start of a task and of
//! the agent. One inotify instance serves all tasks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::state::TaskDir;
use crate::sys::path_of;

type WatchDescriptor = i32;

pub struct Overwrites {
    inotify: AsyncFd<OwnedFd>,
    /// Two runs of one task share a directory, and so a descriptor.
    watched: Mutex<HashMap<WatchDescriptor, Vec<Arc<Notify>>>>,
}

pub struct Watch {
    descriptor: WatchDescriptor,
    signal: Arc<Notify>,
    all: Arc<Overwrites>,
}

impl Overwrites {
    pub fn new() -> Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("cannot watch files; raise the sysctl fs.inotify.max_user_instances")?;
        Ok(Self { inotify: crate::sys::async_fd(inotify)?, watched: Mutex::default() })
    }

    pub fn watch(self: &Arc<Self>, task: &TaskDir) -> Result<Watch> {
        let secrets = task.open()?.enter("secrets")?;
        let events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::ATTRIB;
        let descriptor = inotify::add_watch(&self.inotify, path_of(&secrets), events)
            .context("cannot watch secrets/; raise the sysctl fs.inotify.max_user_watches")?;
        let signal = Arc::new(Notify::new());
        self.watched.lock().entry(descriptor).or_default().push(signal.clone());
        Ok(Watch { descriptor, signal, all: self.clone() })
    }

    pub async fn run(&self) -> Infallible {
        loop {
            let mut ready = self.inotify.readable().await.expect("the runtime outlives its tasks");
            let _ = ready.try_io(|_| self.read_events());
            // A task that writes without pause must not keep the runtime's one thread.
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }

    /// Signals the watches for one buffer of events.
    fn read_events(&self) -> std::io::Result<()> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let watched = self.watched.lock();
        loop {
            let event = reader.next()?;
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                // Events were lost, so any task's files may have changed.
                for signal in watched.values().flatten() {
                    signal.notify_one();
                }
            } else if calls_for_rewrite(&event)
                && let Some(signals) = watched.get(&event.wd())
            {
                signals.iter().for_each(|signal| signal.notify_one());
            }
            if reader.is_buffer_empty() {
                return Ok(());
            }
        }
    }
}

fn calls_for_rewrite(event: &inotify::Event) -> bool {
    let name = event.file_name().and_then(|name| name.to_str().ok()).unwrap_or_default();
    match name {
        // From 2.0.3 Nomad does not close si_token after writing it, so the write itself must count.
        "consul_token" | "si_token" => true,
        // We edit this file and cannot parse half of it, so wait until it is closed.
        "envoy_bootstrap.json" => event.events().intersects(ReadFlags::CLOSE_WRITE | ReadFlags::ATTRIB),
        // A served task's files follow its JWT's owner, which Nomad sets after writing it.
        _ => name.ends_with(".jwt") && event.events().contains(ReadFlags::ATTRIB),
    }
}

impl Watch {
    pub async fn next(&self) {
        self.signal.notified().await
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.all.watched.lock();
        let signals = watched.entry(self.descriptor).or_default();
        signals.retain(|signal| !Arc::ptr_eq(signal, &self.signal));
        if signals.is_empty() {
            watched.remove(&self.descriptor);
            let _ = inotify::remove_watch(&self.all.inotify, self.descriptor);
        }
    }
}
