//! The connection from the plugin. While it lasts an agent is there, and our log lines go to it.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc::Receiver;
use tokio::time::{interval, timeout};

use super::parts::{AttachedPlugin, Daemon};
use super::protocol::{Channel, HEARTBEAT_INTERVAL, ToDaemon, ToPlugin};
use crate::sockets::Listeners;
use crate::state::DAEMON_SOCKET;

const PLUGIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The agent's start waits meanwhile. A script that takes longer is run again by the next daemon.
const SCRIPTS_TIMEOUT: Duration = Duration::from_secs(10);

/// Serves one plugin after the other. Ends when one comes with other settings than ours.
pub async fn serve(daemon: &Daemon, log_lines: &mut Receiver<String>) {
    loop {
        let Ok(channel) = Channel::new(daemon.sockets.accept(DAEMON_SOCKET).await) else { continue };
        let Ok(Ok(Some((ToDaemon::Attach { settings, mhz_per_core }, _)))) =
            timeout(PLUGIN_TIMEOUT, channel.receive()).await
        else {
            continue;
        };
        let channel = Arc::new(channel);
        if settings != daemon.settings {
            daemon.plugin.send_replace(Some(AttachedPlugin { channel: channel.clone(), mhz_per_core: None }));
            let listeners = daemon.sockets.subscribe().borrow().clone();
            let _ = timeout(PLUGIN_TIMEOUT, send_sockets(&channel, &listeners, &Listeners::new())).await;
            daemon.host.scripts.close();
            let _ = timeout(SCRIPTS_TIMEOUT, daemon.host.scripts.wait()).await;
            return;
        }
        daemon.plugin.send_replace(Some(AttachedPlugin { channel: channel.clone(), mhz_per_core }));
        tokio::select! {
            _ = talk(daemon, &channel, log_lines, mhz_per_core.is_none()) => {}
            () = until_closed(&channel) => {}
        }
        daemon.plugin.send_replace(None);
        daemon.host.events.set_agent_ready(false);
    }
}

async fn until_closed(channel: &Channel) {
    while let Ok(Some(_)) = channel.receive::<ToDaemon>().await {}
}

/// Ends only with an error.
async fn talk(
    daemon: &Daemon,
    channel: &Channel,
    log_lines: &mut Receiver<String>,
    is_probe: bool,
) -> io::Result<()> {
    let mut listeners = daemon.sockets.subscribe();
    let mut sent = listeners.borrow_and_update().clone();
    send_sockets(channel, &sent, &Listeners::new()).await?;
    channel.send(&ToPlugin::Attached, Some(File::open("/proc/self/exe")?.as_fd())).await?;
    let mut heartbeat = interval(HEARTBEAT_INTERVAL);
    loop {
        tokio::select! {
            // A probe is ended at once, and the lines would be lost with it.
            Some(line) = log_lines.recv(), if !is_probe => channel.send(&ToPlugin::Log { line }, None).await?,
            _ = heartbeat.tick() => channel.send(&ToPlugin::Heartbeat, None).await?,
            _ = listeners.changed() => {
                let present = listeners.borrow_and_update().clone();
                send_sockets(channel, &present, &sent).await?;
                sent = present;
            }
        }
    }
}

async fn send_sockets(channel: &Channel, present: &Listeners, sent: &Listeners) -> io::Result<()> {
    for name in sent.keys().filter(|name| !present.contains_key(*name)) {
        channel.send(&ToPlugin::SocketClosed { name: name.clone() }, None).await?;
    }
    for (name, socket) in present {
        if sent.get(name).is_none_or(|earlier| !Arc::ptr_eq(earlier, socket)) {
            channel.send(&ToPlugin::Socket { name: name.clone() }, Some(socket.as_fd())).await?;
        }
    }
    Ok(())
}

/// Sends the last log lines and hangs up, upon which the plugin starts the next daemon.
pub async fn close(daemon: &Daemon, log_lines: &mut Receiver<String>) {
    let Some(plugin) = daemon.plugin.send_replace(None) else { return };
    let send_all = async {
        while let Ok(line) = log_lines.try_recv() {
            plugin.channel.send(&ToPlugin::Log { line }, None).await?;
        }
        io::Result::Ok(())
    };
    let _ = timeout(PLUGIN_TIMEOUT, send_all).await;
}
