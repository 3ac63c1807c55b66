//! The facilities of this node that every task uses.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};
use tokio_util::task::TaskTracker;

use super::events::Events;
use crate::background::Background;
use crate::config::PluginOptions;
use crate::consul::Consul;
use crate::metrics::Counters;
use crate::proxy::{Endpoints, Forwarder, Upstream};
use crate::sandbox::{EmptyMountNs, Isolation, Users};
use crate::sockets::Sockets;
use crate::state::{self, TASKS, USERS};
use crate::supervisor::EXIT_FILE;
use crate::task_dir::Overwrites;
use crate::time::{Pacer, Rate};

/// Half of the threads for file I/O, so that a burst of starts keeps no token waiting.
const SPAWNS: usize = 4;

pub struct Host {
    pub options: PluginOptions,
    pub state_dir: PathBuf,
    pub boot: String,
    pub background: Background,
    pub consul: Arc<Consul>,
    pub forwarder: Arc<Forwarder>,
    pub counters: Arc<Counters>,
    pub events: Arc<Events>,
    /// The `change_script`s that are running. Replacing the daemon would cut them short.
    pub scripts: TaskTracker,
    pub(super) endpoints: Arc<Endpoints>,
    pub(super) users: Users,
    pub(super) spawns: Semaphore,
    pub(super) overwrites: Arc<Overwrites>,
    /// Tasks take turns to ask the Consul agent about their services.
    pub(super) service_reads: Pacer,
    /// One task has found a service missing, so the others need not wait for their turn.
    pub(super) service_lost: Notify,
    empty_mount_ns: Mutex<Option<Arc<EmptyMountNs>>>,
}

impl Host {
    pub fn new(
        options: PluginOptions,
        sockets: Arc<Sockets>,
        consul: Consul,
        upstream: Upstream,
    ) -> Result<Arc<Self>> {
        let (background, overwrites) = (Background::default(), Arc::new(Overwrites::new()?));
        let watching = overwrites.clone();
        background.spawn(async move { watching.run().await });
        let (state_dir, consul) = (sockets.state_dir().to_owned(), Arc::new(consul));
        let forwarder =
            Arc::new(Forwarder { upstream, consul: consul.clone(), background: background.clone() });
        Ok(Arc::new(Self {
            endpoints: Endpoints::start(forwarder.clone(), sockets, options.endpoint_connections as usize)?,
            forwarder,
            options,
            boot: state::boot_id()?,
            background,
            consul,
            counters: Arc::default(),
            events: Arc::default(),
            scripts: TaskTracker::new(),
            users: Users::open(state_dir.join(USERS))?,
            spawns: Semaphore::new(SPAWNS),
            overwrites,
            service_reads: Pacer::new(Rate::new(Duration::from_secs(1), 1)),
            service_lost: Notify::new(),
            empty_mount_ns: Mutex::default(),
            state_dir,
        }))
    }

    pub(super) fn run_dir(&self, key: &str) -> PathBuf {
        self.state_dir.join(TASKS).join(key)
    }

    /// Blocks. Whether a task of this allocation has been started and has recorded no exit.
    pub(super) fn has_live_run(&self, alloc_id: &str) -> bool {
        let Ok(runs) = std::fs::read_dir(self.state_dir.join(TASKS)) else { return true };
        runs.flatten().any(|run| {
            run.file_name().to_string_lossy().starts_with(alloc_id) && !run.path().join(EXIT_FILE).exists()
        })
    }

    /// Made for the first task that needs it, so that a node that cannot make it still serves companions.
    pub(super) fn empty_mount_ns(&self) -> Result<Option<Arc<EmptyMountNs>>> {
        let mut namespace = self.empty_mount_ns.lock();
        if namespace.is_none() && Isolation::of(&self.options) == Isolation::Full {
            *namespace = Some(EmptyMountNs::new()?.into());
        }
        Ok(namespace.clone())
    }
}
