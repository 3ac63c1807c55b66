//! What a plugin and a daemon say to each other, apart from Nomad's own protocol.
//!
//! A plugin stays up through any number of upgrades, so these messages are a released format. Each side
//! ignores a message that it does not know.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::ipc;

pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// All that a daemon takes from its agent. An agent with other settings gets a new daemon.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// The plugin's config, as Nomad encoded it.
    pub config: Vec<u8>,
    /// The path that Nomad launches. A new file there is an upgrade.
    pub program: PathBuf,
    /// The variables and namespaces that a daemon inherits and depends on.
    pub inherited: BTreeMap<String, String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToDaemon {
    /// Before `Start`, with a listening socket of the daemon before.
    Socket { name: String },
    /// On a new daemon's standard input. It is answered with `Started` or `Failed`.
    Start {
        settings: Settings,
        /// Why the file at `settings.program` could not be started.
        failed_upgrade: Option<String>,
    },
    /// The first message on `daemon.sock`. The connection then lasts for as long as the plugin or the daemon.
    Attach {
        settings: Settings,
        /// `None` while Nomad only probes the plugin.
        mhz_per_core: Option<f64>,
    },
    #[serde(other)]
    Unknown,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ToPlugin {
    Started,
    Failed {
        reason: String,
    },
    /// With a listening socket to keep, in place of any other of that name.
    Socket {
        name: String,
    },
    /// The daemon no longer listens on this one.
    SocketClosed {
        name: String,
    },
    /// The driver API is ready. It comes with the daemon's own program, to start again if the daemon dies.
    Attached,
    /// With the program to start once this daemon has closed the connection.
    Upgrade,
    /// For the agent's log.
    Log {
        line: String,
    },
    Heartbeat,
    #[serde(other)]
    Unknown,
}

pub struct Channel(AsyncFd<OwnedFd>);

impl Channel {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        Ok(Self(crate::sys::async_fd(socket)?))
    }

    pub async fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<()> {
        self.0.async_io(Interest::WRITABLE, |socket| ipc::send(socket, message, file.as_slice())).await
    }

    /// `None` when the other side has closed the connection.
    pub async fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<(T, Option<OwnedFd>)>> {
        let received = self.0.async_io(Interest::READABLE, |socket| ipc::receive(socket)).await?;
        Ok(received.map(|(message, mut files)| (message, files.pop())))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::formats::samples;

    #[test]
    fn released_messages_are_understood_and_spoken() {
        for sample in samples(2, "to_daemon") {
            assert_eq!(json!(ToDaemon::deserialize(&sample["body"]).unwrap()), sample["body"]);
        }
        for sample in samples(2, "to_plugin") {
            assert_eq!(json!(ToPlugin::deserialize(&sample["body"]).unwrap()), sample["body"]);
        }
    }

    #[test]
    fn a_later_daemons_message_is_ignored() {
        assert_eq!(ToPlugin::deserialize(json!({"type": "later", "more": 1})).unwrap(), ToPlugin::Unknown);
    }
}
