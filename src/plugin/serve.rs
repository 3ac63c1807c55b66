//! The handshake and the gRPC server.

use std::io::Write;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::Mode;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit, umask};
use tokio::net::UnixListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio_stream::wrappers::UnixListenerStream;

use super::base::Base;
use super::forward::Forwarder;
use super::multiplex::Multiplexer;
use super::session::Sessions;
use crate::DRIVER;
use crate::wire::base::base_plugin_server::BasePluginServer;
use crate::wire::plugin::grpc_controller_server::GrpcControllerServer;

const COOKIE: (&str, &str) =
    ("NOMAD_PLUGIN_MAGIC_COOKIE", "e4327c2e01eabfd75a8a67adb114fb34a757d57eee7728d857a8cec6e91a7255");
const OPEN_FILES: u64 = 65_536;

pub fn is_launched_by_nomad() -> bool {
    std::env::var(COOKIE.0).is_ok_and(|value| value == COOKIE.1)
}

pub async fn run(version: &'static str) -> Result<()> {
    let (log, mut log_lines) = crate::log::init();
    // A thread of its own, because the write blocks while the agent hangs.
    std::thread::spawn(move || {
        while let Some(line) = log_lines.blocking_recv() {
            let _ = std::io::stderr().write_all((line + "\n").as_bytes());
        }
    });
    // A Ctrl-C at the agent's terminal reaches us too, and the agent decides when we end.
    let _ignored = (signal(SignalKind::interrupt())?, signal(SignalKind::hangup())?);
    raise_open_files()?;

    // Nomad does not authenticate, so the socket's mode is all that keeps others from starting tasks as root.
    let socket = std::env::temp_dir().join(format!("{DRIVER}-{:016x}.sock", fastrand::u64(..)));
    let usual = umask(Mode::from_raw_mode(0o177));
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("cannot listen on {socket:?}; check the agent's TMPDIR"))?;
    umask(usual);

    let sessions = Arc::new(Sessions::new(log));
    let multiplexer = Arc::new(Multiplexer::default());
    tokio::spawn(multiplexer.clone().run(sessions.state.subscribe()));
    let base = Arc::new(Base::new(version, socket.clone(), sessions.clone()));
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("plugin", tonic_health::ServingStatus::Serving).await;
    writeln!(std::io::stdout(), "1|2|unix|{}|grpc", socket.display())?;

    let server = tonic::transport::Server::builder()
        // Each task holds streams open for its whole life.
        .max_concurrent_streams(None)
        .add_service(health)
        .add_service(GrpcControllerServer::from_arc(base.clone()))
        .add_service(BasePluginServer::from_arc(base.clone()))
        .add_service(Forwarder { sessions, multiplexer });
    tokio::select! {
        served = server.serve_with_incoming(UnixListenerStream::new(listener)) => Ok(served?),
        // The next agent then launches a plugin of its own, with its own options.
        () = until_agent_has_died() => base.exit().await,
    }
}

/// The daemon inherits the limit.
fn raise_open_files() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(OPEN_FILES);
    Ok(setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.map(|current| current.max(wanted)), ..limit },
    )?)
}

/// Only the agent holds the other end of our standard output, and a pipe with no reader polls as an error.
async fn until_agent_has_died() {
    let (died, has_died) = oneshot::channel();
    std::thread::spawn(move || {
        let stdout = std::io::stdout();
        while poll(&mut [PollFd::new(&stdout, PollFlags::empty())], None).is_err() {}
        let _ = died.send(());
    });
    let _ = has_died.await;
}
