//! The side that faces Nomad: the go-plugin handshake, the gRPC services and the hot upgrade.

mod base;
mod control;
mod convert;
mod driver;
mod exec;
mod fingerprint;
mod log;
mod scrape;
mod stats;
mod upgrade;

#[allow(clippy::all, reason = "generated")]
mod wire {
    include!(concat!(env!("OUT_DIR"), "/wire.rs"));
    pub use hashicorp::nomad::plugins::shared::{hclspec, structs};
    pub use hashicorp::nomad::plugins::{base::proto as base, drivers::proto as driver};
}

use std::io::Write;
use std::path::PathBuf;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tokio_stream::wrappers::UnixListenerStream;

pub use control::{NodeStatus, Rotated, ask_rotate, ask_status, ask_trial};
pub use upgrade::{Trial, vet};

use crate::task::{Events, Node};

pub const DRIVER: &str = "keeper";
pub const BINARY: &str = "nomad-driver-keeper";
const COOKIE: (&str, &str) =
    ("NOMAD_PLUGIN_MAGIC_COOKIE", "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255");

struct Plugin {
    version: &'static str,
    socket: PathBuf,
    /// Set by the one launch in three that is not a probe.
    setup: OnceLock<base::Setup>,
    /// The error says why there is none yet.
    node: watch::Sender<Result<Arc<Node>, String>>,
    events: Arc<Events>,
    calls: upgrade::Calls,
    /// Open fingerprint streams: zero while the agent is away.
    agents: AtomicUsize,
    upgrade_refused: watch::Sender<Option<String>>,
}

/// What tonic's traits are implemented on.
#[derive(Clone)]
struct Service(Arc<Plugin>);

pub fn is_launched_by_nomad() -> bool {
    std::env::var(COOKIE.0).is_ok_and(|value| value == COOKIE.1)
}

pub async fn run(version: &'static str) -> Result<()> {
    log::init();
    // A Ctrl-C at the agent's terminal reaches us too, and the agent decides when we end.
    let _ignored = (signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    let files = getrlimit(Resource::Nofile);
    let wanted = files.maximum.unwrap_or(u64::MAX).min(65_536);
    setrlimit(
        Resource::Nofile,
        Rlimit { current: files.current.map(|current| current.max(wanted)), ..files },
    )?;

    // Nomad does not authenticate, so the socket's mode is all that keeps others from starting tasks as root.
    let socket = std::env::temp_dir().join(format!("{DRIVER}-{:016x}.sock", fastrand::u64(..)));
    let usual = umask(Mode::from_raw_mode(0o177));
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("cannot listen on {socket:?}; check the agent's TMPDIR"))?;
    umask(usual);

    let service = Service(Arc::new(Plugin {
        version,
        socket,
        setup: OnceLock::new(),
        node: watch::Sender::new(Err("keeper is starting".into())),
        events: Arc::default(),
        calls: upgrade::Calls::default(),
        agents: AtomicUsize::new(0),
        upgrade_refused: watch::Sender::new(None),
    }));
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("plugin", tonic_health::ServingStatus::Serving).await;
    writeln!(std::io::stdout(), "1|2|unix|{}|grpc", service.0.socket.display())?;

    let server = tonic::transport::Server::builder()
        // Each task holds streams open for its whole life.
        .max_concurrent_streams(None)
        .add_service(health)
        .add_service(wire::plugin::grpc_controller_server::GrpcControllerServer::new(service.clone()))
        .add_service(wire::base::base_plugin_server::BasePluginServer::new(service.clone()))
        .add_service(
            wire::driver::driver_server::DriverServer::new(service).max_decoding_message_size(64 << 20),
        );
    Ok(server.serve_with_incoming(UnixListenerStream::new(listener)).await?)
}

impl Plugin {
    /// Exits at a moment when no token is unrecorded and no notice half-given, or at `patience`.
    /// Calls to WaitTask stay unanswered, which Nomad reads as "start the plugin again". It returns
    /// if `may_go` no longer holds by then.
    async fn exit_when_quiet(&self, patience: Duration, may_go: impl Fn() -> bool) {
        let node = self.node.borrow().clone().ok();
        // It stays queued past the timeout, so that no new action begins.
        let mut quiet = std::pin::pin!(async { Some(node.as_ref()?.shared().activity.write().await) });
        let _quiet = tokio::time::timeout(patience, &mut quiet).await;
        if node.is_some() {
            // For the last replies and events to leave.
            tokio::time::sleep(Duration::from_millis(25)).await;
        }
        if may_go() {
            let _ = std::fs::remove_file(&self.socket);
            std::process::exit(0)
        }
    }
}
