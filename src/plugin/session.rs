//! Staying attached to a daemon: to the one that runs, and then to each next one.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hyper_util::rt::TokioIo;
use rustix::net::{SocketAddrUnix, connect, sockopt};
use rustix::process::{Signal, kill_process};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Endpoint;
use tracing::{error, warn};

use super::launcher::Launcher;
use crate::daemon::protocol::{Channel, HEARTBEAT_INTERVAL, ToDaemon, ToPlugin};
use crate::log::Queue;
use crate::state::{self, DAEMON_SOCKET, DRIVER_SOCKET, Lock, Records};

/// Before the same daemon is asked again, if only the connection to it broke.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A daemon that is silent for this many heartbeats is hung. They are counted one by one, so that a pause of
/// the whole machine counts as one. The agent's start waits for the first answer, so that gets fewer.
const SILENT_BEATS: u32 = 12;
const SILENT_BEATS_AT_FIRST: u32 = 3;

#[derive(Clone)]
pub enum DaemonState {
    /// Calls wait.
    Changing,
    /// With the way to its driver service.
    Attached(tonic::transport::Channel),
    /// It is tried again. Meanwhile the driver is unhealthy, for this reason.
    Failed { reason: String, was_attached: bool },
}

pub struct Sessions {
    pub state: watch::Sender<DaemonState>,
    log: &'static Queue,
}

impl Sessions {
    pub fn new(log: &'static Queue) -> Self {
        Self { state: watch::Sender::new(DaemonState::Changing), log }
    }

    pub async fn until_settled(&self) {
        let _ = self.state.subscribe().wait_for(|state| !matches!(state, DaemonState::Changing)).await;
    }

    pub async fn until_attached(&self) {
        let _ = self.state.subscribe().wait_for(|state| matches!(state, DaemonState::Attached(_))).await;
    }

    pub async fn run(
        self: Arc<Self>,
        state_dir: PathBuf,
        config: Vec<u8>,
        mhz_per_core: Option<f64>,
    ) -> Infallible {
        let mut launcher = Launcher::new(config);
        let mut agent_lock = None;
        let mut pause = Duration::ZERO;
        loop {
            let began = Instant::now();
            let outcome = self.one_session(&state_dir, &mut agent_lock, &mut launcher, mhz_per_core).await;
            match outcome {
                Ok(()) => _ = self.state.send_replace(DaemonState::Changing),
                Err(error) => self.fail(format!("{error:#}"), launcher.program.is_some()),
            }
            // Only a daemon that keeps failing at once is started at a slower pace.
            if began.elapsed() > LONGEST_PAUSE / 4 && matches!(*self.state.borrow(), DaemonState::Changing) {
                pause = Duration::ZERO;
            } else {
                sleep(pause).await;
                pause = (pause * 2).clamp(Duration::from_millis(10), LONGEST_PAUSE);
            }
        }
    }

    fn fail(&self, reason: String, was_attached: bool) {
        let is_known =
            matches!(&*self.state.borrow(), DaemonState::Failed { reason: known, .. } if *known == reason);
        if !is_known {
            error!("{reason}");
            self.state.send_replace(DaemonState::Failed { reason, was_attached });
        }
    }

    /// Ends when the daemon has stopped or died.
    async fn one_session(
        &self,
        state_dir: &Path,
        agent_lock: &mut Option<Lock>,
        launcher: &mut Launcher,
        mhz_per_core: Option<f64>,
    ) -> Result<()> {
        if agent_lock.as_ref().is_none_or(Lock::is_deleted) {
            *agent_lock = Some(Lock::for_agent(state_dir)?);
        }
        if !state::has_daemon(state_dir) {
            launcher.start_daemon().await?;
        }
        let socket = crate::ipc::socket()?;
        let records = Records::open(state_dir)?;
        connect(&socket, &SocketAddrUnix::new(records.short_path(DAEMON_SOCKET))?).with_context(|| {
            format!(
                "process {} holds state_dir {state_dir:?} and is no daemon; end it",
                state::daemon_pid(state_dir)
            )
        })?;
        // It is 0, and so an error, for a daemon in another PID namespace.
        let pid = sockopt::socket_peercred(&socket).ok().map(|peer| peer.pid);
        let channel = Channel::new(socket)?;
        channel.send(&ToDaemon::Attach { settings: launcher.settings.clone(), mhz_per_core }, None).await?;

        // We hold the listening socket ourselves, so the connection would not fail if the daemon had just died.
        let died_unheard = async {
            while state::has_daemon(state_dir) {
                sleep(Duration::from_millis(10)).await;
            }
        };
        let first = tokio::select! {
            biased;
            first = receive(&channel, SILENT_BEATS_AT_FIRST) => first,
            () = died_unheard => return Ok(()),
        };
        let Err(silence) = self.follow(state_dir, &channel, first, launcher).await else { return Ok(()) };
        warn!("{silence}, so it is killed and started again");
        kill_process(
            pid.context("the daemon does not answer, and cannot be killed from here")?,
            Signal::KILL,
        )?;
        Ok(())
    }

    /// Fails if the daemon hangs.
    async fn follow(
        &self,
        state_dir: &Path,
        channel: &Channel,
        first: Result<Received>,
        launcher: &mut Launcher,
    ) -> Result<()> {
        let mut received = first?;
        if received.is_some() {
            // The daemon now sends all that it listens on.
            launcher.sockets = BTreeMap::new();
        }
        while let Some(message) = received {
            match message {
                (ToPlugin::Socket { name }, Some(socket)) => _ = launcher.sockets.insert(name, socket),
                (ToPlugin::SocketClosed { name }, _) => _ = launcher.sockets.remove(&name),
                (ToPlugin::Attached, program) => {
                    launcher.program = program;
                    self.state.send_replace(DaemonState::Attached(driver_channel(state_dir)));
                }
                (ToPlugin::Upgrade, program) => {
                    launcher.upgrade = program;
                    self.state.send_replace(DaemonState::Changing);
                }
                (ToPlugin::Log { line }, _) => self.log.push(line),
                _ => {}
            }
            received = receive(channel, SILENT_BEATS).await?;
        }
        Ok(())
    }
}

/// `None` when the daemon has closed the connection.
type Received = Option<(ToPlugin, Option<std::os::fd::OwnedFd>)>;

async fn receive(channel: &Channel, beats: u32) -> Result<Received> {
    for _ in 0..beats {
        if let Ok(received) = timeout(HEARTBEAT_INTERVAL, channel.receive()).await {
            return Ok(received.unwrap_or(None));
        }
    }
    bail!("the daemon has not answered for {:?}", HEARTBEAT_INTERVAL * beats)
}

fn driver_channel(state_dir: &Path) -> tonic::transport::Channel {
    let state_dir = state_dir.to_owned();
    let connect = tower::service_fn(move |_| {
        let state_dir = state_dir.clone();
        async move { crate::sockets::connect(&state_dir, DRIVER_SOCKET).await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://daemon")
        // A stream that nobody reads fills only its own window, and so holds up no other.
        .initial_stream_window_size(1 << 20)
        .initial_connection_window_size(1 << 30)
        .connect_with_connector_lazy(connect)
}
