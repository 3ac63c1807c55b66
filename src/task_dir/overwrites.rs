//! Noticing that Nomad has written its own token over ours, as it does at each start of a task and of
//! the agent. One inotify instance serves all tasks.

use std::collections::HashMap;
use std::convert::Infallible;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, InotifyEvent, WatchDescriptor};
use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;

use super::TaskDir;
use crate::sys::path_of;

pub struct Overwrites {
    inotify: Inotify,
    readiness: AsyncFd<OwnedFd>,
    /// Two runs of one task share a directory, and so a descriptor.
    watched: Mutex<HashMap<WatchDescriptor, watch::Sender<()>>>,
}

pub struct Watch {
    descriptor: WatchDescriptor,
    signal: watch::Receiver<()>,
    all: Arc<Overwrites>,
}

impl Overwrites {
    pub fn new() -> Result<Self> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)
            .context("cannot watch files; raise the sysctl fs.inotify.max_user_instances")?;
        let readiness = crate::sys::async_fd(inotify.as_fd().try_clone_to_owned()?)?;
        Ok(Self { inotify, readiness, watched: Mutex::default() })
    }

    pub fn watch(self: &Arc<Self>, task: &TaskDir) -> Result<Watch> {
        let secrets = task.open()?.enter("secrets")?;
        let added = self
            .inotify
            .add_watch(&path_of(&secrets), AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_ATTRIB);
        let descriptor =
            added.context("cannot watch secrets/; raise the sysctl fs.inotify.max_user_watches")?;
        let signal = self.watched.lock().entry(descriptor).or_default().subscribe();
        Ok(Watch { descriptor, signal, all: self.clone() })
    }

    pub async fn run(&self) -> Infallible {
        loop {
            let mut ready = self.readiness.readable().await.expect("the runtime outlives its tasks");
            let Ok(Ok(events)) = ready.try_io(|_| Ok(self.inotify.read_events()?)) else { continue };
            for event in &events {
                let watched = self.watched.lock();
                if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) {
                    watched.values().for_each(|signal| signal.send_replace(()));
                } else if let Some(signal) = watched.get(&event.wd).filter(|_| matters(event)) {
                    signal.send_replace(());
                }
            }
            // A task that writes without pause must not keep the runtime's one thread.
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }
}

/// A served task's files follow its JWT's owner, which Nomad sets after writing it.
fn matters(event: &InotifyEvent) -> bool {
    let name = event.name.as_ref().and_then(|name| name.to_str()).unwrap_or_default();
    ["consul_token", "si_token", "envoy_bootstrap.json"].contains(&name)
        || (name.ends_with(".jwt") && event.mask.contains(AddWatchFlags::IN_ATTRIB))
}

impl Watch {
    pub async fn next(&mut self) {
        self.signal.changed().await.expect("the sender stays while a watch does");
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let mut watched = self.all.watched.lock();
        if watched[&self.descriptor].receiver_count() == 1 {
            watched.remove(&self.descriptor);
            let _ = self.all.inotify.rm_watch(self.descriptor);
        }
    }
}
