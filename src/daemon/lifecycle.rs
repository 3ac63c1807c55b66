//! A daemon's start, its reasons to stop, and the stop itself.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::stdio::{dup2_stderr, dup2_stdin};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::parts::Daemon;
use super::protocol::{Channel, ToDaemon, ToPlugin};
use super::{control, driver, scrape, session, upgrade};
use crate::state::CRASH_LOG;
use crate::time::Moment;

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// Long enough for a restart of the agent.
const IDLE_EXIT_AFTER: Duration = Duration::from_secs(120);
/// For file I/O in flight, and again for the last save.
const DISK_TIMEOUT: Duration = Duration::from_secs(15);
/// Above Consul's longest blocking query.
const LINGER_TIMEOUT: Duration = Duration::from_secs(11 * 60);

pub async fn run(version: &'static str) -> Result<()> {
    let (_, mut log_lines) = crate::log::init();
    // A Ctrl-C at the agent's terminal must not reach us.
    let _ = rustix::process::setsid();
    rustix::thread::set_name(c"keeper-daemon")?;
    let mut terminated = signal(SignalKind::terminate())?;
    let (daemon, failed_upgrade) = start(version).await?;
    serve(&daemon);
    info!(version, "keeper is ready");

    tokio::select! {
        () = session::serve(&daemon, &mut log_lines) => info!("the agent's settings have changed, so the daemon is replaced"),
        () = upgrade::watch(&daemon, failed_upgrade) => {}
        () = keep_house(&daemon) => {}
        _ = terminated.recv() => info!("the daemon stops for SIGTERM"),
    }

    let background = &daemon.host.background;
    let has_stopped = background.stop(DISK_TIMEOUT).await;
    daemon.sockets.close_all();
    if !has_stopped || timeout(DISK_TIMEOUT, daemon.save_all()).await.is_err() {
        // Only our exit ends that I/O for sure, and it must not go on beside a successor.
        error!("file I/O hangs, so the daemon ends without waiting for it");
        session::close(&daemon, &mut log_lines).await;
        return Ok(());
    }
    daemon.unlock();
    session::close(&daemon, &mut log_lines).await;
    background.finish_lingering(LINGER_TIMEOUT).await;
    Ok(())
}

/// Takes the settings from the plugin on standard input, and tells it how the start went.
async fn start(version: &'static str) -> Result<(Arc<Daemon>, Option<String>)> {
    let launcher = Channel::new(std::io::stdin().as_fd().try_clone_to_owned()?);
    let launcher = launcher.context("only the plugin starts the daemon")?;
    dup2_stdin(File::open("/dev/null")?)?;
    let mut inherited = BTreeMap::new();
    let (settings, failed_upgrade) = loop {
        match launcher.receive().await.context("only the plugin starts the daemon")? {
            Some((ToDaemon::Socket { name }, Some(socket))) => _ = inherited.insert(name, socket),
            Some((ToDaemon::Start { settings, failed_upgrade }, _)) => break (settings, failed_upgrade),
            Some(_) => {}
            None => bail!("the plugin has gone"),
        }
    };
    let opened = Daemon::open(version, settings, inherited);
    let answer = match &opened {
        Ok(_) => ToPlugin::Started,
        Err(error) => ToPlugin::Failed { reason: format!("{error:#}") },
    };
    let _ = launcher.send(&answer, None).await;
    let daemon = opened?;

    // A panic cannot go through the log's queue, so it goes to a file that the next daemon reports.
    let crash_log = daemon.host.state_dir.join(CRASH_LOG);
    for line in std::fs::read_to_string(&crash_log).unwrap_or_default().lines() {
        error!("the daemon before this one crashed: {line}");
    }
    if let Ok(file) = File::create(&crash_log) {
        dup2_stderr(file)?;
    }
    Ok((daemon, failed_upgrade))
}

fn serve(daemon: &Arc<Daemon>) {
    let (background, consul) = (&daemon.host.background, daemon.host.consul.clone());
    background.linger(driver::serve(daemon.clone()));
    background.linger(scrape::serve(daemon.clone()));
    background.spawn(control::serve(daemon.clone()));
    background.spawn(async move {
        futures_util::future::join_all(consul.watchers().map(|home| home.probe())).await
    });
}

/// Ends when the daemon has held nothing, and has had no agent, for a while.
async fn keep_house(daemon: &Daemon) {
    let mut needed_at = Moment::now();
    let mut has_warned = false;
    loop {
        sleep(HOUSEKEEPING_INTERVAL).await;
        let is_needed = daemon.plugin.borrow().is_some() || !daemon.holds_nothing();
        if is_needed {
            needed_at = Moment::now();
        } else if daemon.is_state_dir_deleted() || Moment::now().since(needed_at) > IDLE_EXIT_AFTER {
            return;
        }
        if daemon.is_state_dir_deleted() {
            match daemon.restore_state_dir().await {
                Ok(()) => has_warned = false,
                Err(_) if has_warned => {}
                Err(error) => {
                    warn!("state_dir was deleted, and cannot be made again: {error:#}");
                    has_warned = true;
                }
            }
        }
    }
}
