//! What a daemon consists of.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::sync::watch;
use tracing::warn;

use super::protocol::{Channel, Settings};
use super::trial::parse_options;
use crate::consul::{self, Consul};
use crate::credential::Kept;
use crate::proxy::{Logins, Relay, Upstream};
use crate::sockets::Sockets;
use crate::state::{self, CONTROL_SOCKET, DAEMON_SOCKET, DRIVER_SOCKET, LOGINS, Lock};
use crate::task::{Host, Node};

pub struct Daemon {
    pub version: &'static str,
    pub settings: Settings,
    pub host: Arc<Host>,
    pub node: Arc<Node>,
    pub logins: Arc<Logins>,
    pub sockets: Arc<Sockets>,
    pub plugin: watch::Sender<Option<AttachedPlugin>>,
    pub upgrade_refused: Mutex<Option<String>>,
    /// `None` once a successor may start.
    lock: Mutex<Option<Lock>>,
}

#[derive(Clone)]
pub struct AttachedPlugin {
    pub channel: Arc<Channel>,
    /// `None` while Nomad only probes the plugin.
    pub mhz_per_core: Option<f64>,
}

impl Daemon {
    pub fn open(
        version: &'static str,
        settings: Settings,
        inherited: BTreeMap<String, OwnedFd>,
    ) -> Result<Arc<Self>> {
        let options = parse_options(&settings.config)?;
        let state_dir = options.state_dir();
        let lock = Lock::for_daemon(&state_dir)?;
        let sockets = Arc::new(Sockets::new(&state_dir, inherited));
        sockets.listen(DAEMON_SOCKET, SocketType::SEQPACKET)?;
        sockets.listen(DRIVER_SOCKET, SocketType::STREAM)?;
        sockets.listen(CONTROL_SOCKET, SocketType::STREAM)?;

        let mut saved = state::load(&state_dir)?;
        let consul = consul::Settings::resolve(&options.consul, crate::env::variable)?;
        let upstream = Upstream::http(consul.local.clone(), consul.basic_auth.as_ref());
        let grpc_upstream = Upstream::grpc(consul.grpc.clone());
        let host = Host::new(options, sockets.clone(), Consul::new(consul), upstream)?;
        let mut boots = saved
            .tokens
            .values()
            .map(|token| &token.record.boot)
            .chain(saved.logins.values().map(|login| &login.boot));
        if boots.any(|boot| *boot == host.boot) {
            host.consul.watchers().for_each(|watcher| watcher.wait_out_predecessor());
        }
        let Host { consul, counters, background, options, .. } = &*host;
        let logins = Logins::new(
            consul.clone(),
            counters.clone(),
            background.clone(),
            host.state_dir.join(LOGINS),
            host.boot.clone(),
            options.logout_delay,
        );
        logins.resume(std::mem::take(&mut saved.logins), options.relay);
        if options.relay {
            Relay::start(host.forwarder.clone(), grpc_upstream, logins.clone(), sockets.clone())?;
        }
        let node = Node::open(host.clone(), saved);
        sockets.close_unclaimed();
        Ok(Arc::new(Self {
            version,
            settings,
            host,
            node,
            logins,
            sockets,
            plugin: watch::Sender::new(None),
            upgrade_refused: Mutex::default(),
            lock: Mutex::new(Some(lock)),
        }))
    }

    pub fn kept_tokens(&self) -> Vec<Arc<dyn Kept>> {
        [self.node.kept_tokens(), self.logins.kept_tokens()].concat()
    }

    pub fn holds_nothing(&self) -> bool {
        self.node.holds_nothing() && self.logins.is_empty()
    }

    pub fn unstored_records(&self) -> usize {
        self.node.unstored_records() + self.logins.unstored_records()
    }

    /// Why a successor would not find on disk all that we know. It tries a write.
    pub async fn state_dir_fault(&self) -> Option<String> {
        let dir = self.host.state_dir.clone();
        if let Err(error) = self.host.background.blocking(move || state::try_write(&dir)).await {
            return Some(format!("{error:#}"));
        }
        let dir = &self.host.state_dir;
        match (self.node.unrecoverable_tasks(), self.unstored_records()) {
            (0, 0) if self.is_state_dir_deleted() => Some(format!("state_dir {dir:?} was deleted")),
            (0, 0) => None,
            (0, unstored) => Some(format!("{unstored} records have yet to be written to state_dir {dir:?}")),
            (tasks, _) => Some(format!(
                "state_dir {dir:?} was deleted under {tasks} running tasks, which a later daemon would not find; restart them"
            )),
        }
    }

    pub fn is_state_dir_deleted(&self) -> bool {
        self.lock.lock().as_ref().is_some_and(Lock::is_deleted)
    }

    /// Makes the directory again, with our sockets and records.
    pub async fn restore_state_dir(&self) -> Result<()> {
        let lock = Lock::for_daemon(&self.host.state_dir)?;
        self.sockets.restore()?;
        self.logins.store_again();
        self.node.store_again().await?;
        *self.lock.lock() = Some(lock);
        warn!("state_dir {:?} was deleted, and has been made again", self.host.state_dir);
        Ok(())
    }

    pub async fn save_all(&self) {
        tokio::join!(self.node.save_all(), self.logins.save_all());
    }

    pub fn unlock(&self) {
        *self.lock.lock() = None;
    }
}
