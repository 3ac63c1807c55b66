//! Noticing a new binary at the plugin's path, and choosing the moment to give way to it.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::parts::Daemon;
use super::protocol::ToPlugin;
use super::trial::{Trial, vet};
use crate::BINARY;
use crate::stamp::Stamp;
use crate::sys::path_of;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A `change_script` that still runs after this is cut short, and the next daemon runs it again.
const SCRIPTS_TIMEOUT: Duration = Duration::from_secs(600);
const PLUGIN_TIMEOUT: Duration = Duration::from_secs(5);

/// Ends when the plugin has been given the new program, and waits for us to stop. Only a plugin starts a
/// daemon, so with the agent away an upgrade waits for its return.
pub async fn watch(daemon: &Daemon, failed_upgrade: Option<String>) {
    let path = &daemon.settings.program;
    let running = Stamp::at("/proc/self/exe").map(|stamp| stamp.inode);
    let mut last_seen = Stamp::at(path);
    // The outer `Option` says whether anything was refused, since a missing file can be.
    let mut refused = None;
    if let Some(reason) = failed_upgrade {
        refuse(daemon, &reason);
        refused = Some(last_seen);
    }
    loop {
        sleep(POLL_INTERVAL).await;
        let present = Stamp::at(path);
        let is_settled = present == last_seen;
        last_seen = present;
        if present.map(|stamp| stamp.inode) == running {
            *daemon.upgrade_refused.lock() = None;
            continue;
        }
        let has_agent = daemon.plugin.borrow().as_ref().is_some_and(|plugin| plugin.mhz_per_core.is_some());
        if !is_settled || refused == Some(present) || !has_agent || must_wait(daemon).await {
            continue;
        }
        match try_out(daemon).await {
            Ok((program, version)) => {
                if give_way(daemon, &program).await {
                    return info!(from = daemon.version, to = version, "upgrading");
                }
            }
            // The disk may have filled up during the trial, which is no fault of the file's.
            Err(_) if must_wait(daemon).await => {}
            Err(error) => {
                refuse(daemon, &format!("{error:#}"));
                refused = Some(present);
            }
        }
    }
}

/// It is opened first, so that the file that passed is the one that is started.
async fn try_out(daemon: &Daemon) -> Result<(File, String)> {
    let program = File::open(&daemon.settings.program).context("it cannot be read")?;
    let trial = Trial { state_dir: daemon.host.state_dir.clone(), config: daemon.settings.config.clone() };
    let version = vet(&path_of(&program), &trial).await?;
    Ok((program, version))
}

/// Returns whether the plugin has the program.
async fn give_way(daemon: &Daemon, program: &File) -> bool {
    daemon.host.scripts.close();
    let _ = timeout(SCRIPTS_TIMEOUT, daemon.host.scripts.wait()).await;
    let Some(plugin) = daemon.plugin.borrow().clone() else { return false };
    if plugin.mhz_per_core.is_none() || daemon.unstored_records() > 0 {
        return false;
    }
    let sent = timeout(PLUGIN_TIMEOUT, plugin.channel.send(&ToPlugin::Upgrade, Some(program.as_fd())));
    matches!(sent.await, Ok(Ok(())))
}

async fn must_wait(daemon: &Daemon) -> bool {
    let Some(fault) = daemon.state_dir_fault().await else {
        *daemon.upgrade_refused.lock() = None;
        return false;
    };
    report(daemon, format!("the upgrade to {:?} waits: {fault}", daemon.settings.program));
    true
}

fn refuse(daemon: &Daemon, reason: &str) {
    let path = &daemon.settings.program;
    report(
        daemon,
        format!(
            "not upgrading to {path:?}: {reason}. Put a whole {BINARY} there before the agent next starts it"
        ),
    );
}

fn report(daemon: &Daemon, message: String) {
    let earlier = daemon.upgrade_refused.lock().replace(message.clone());
    if earlier.as_ref() != Some(&message) {
        warn!("{message}");
    }
}
