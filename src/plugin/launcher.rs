//! Starting a daemon, with what the daemon before it left in our care.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
use tokio::process::Command;
use tokio::time::timeout;

use crate::daemon::protocol::{Channel, Settings, ToDaemon, ToPlugin};
use crate::sys::{NO_MALLOC_CACHE, path_of};
use crate::{BINARY, daemon};

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// With `CONSUL_*`, the variables that a daemon reads or passes on to tasks.
const VARIABLES: [&str; 9] =
    ["HOME", "LANG", "LOGNAME", "PATH", "SSL_CERT_DIR", "SSL_CERT_FILE", "TMPDIR", "TZ", "USER"];

pub struct Launcher {
    pub settings: Settings,
    /// While we hold these, connections to a daemon that is gone queue for the next.
    pub sockets: BTreeMap<String, OwnedFd>,
    /// The program of the last daemon that worked. Before there was one, it is our own.
    pub program: Option<OwnedFd>,
    /// The program that the last daemon gave way to.
    pub upgrade: Option<OwnedFd>,
}

impl Launcher {
    pub fn new(config: Vec<u8>) -> Self {
        let mut inherited = BTreeMap::new();
        for (name, value) in std::env::vars_os() {
            let name = name.to_string_lossy();
            let is_token = name.contains("TOKEN");
            if (name.starts_with("CONSUL_") && !is_token) || VARIABLES.contains(&&*name) {
                inherited.insert(name.into_owned(), value.to_string_lossy().into_owned());
            }
        }
        // A daemon in the namespaces of an earlier agent would not see this one's mounts or network.
        for path in ["/proc/self/ns/mnt", "/proc/self/ns/net"] {
            inherited
                .insert(path.into(), fs::read_link(path).unwrap_or_default().to_string_lossy().into_owned());
        }
        let program = std::env::args_os().next().map(PathBuf::from).unwrap_or_default();
        Self {
            settings: Settings { config, program, inherited },
            sockets: BTreeMap::new(),
            program: None,
            upgrade: None,
        }
    }

    /// If an upgrade does not start, the program before it is started again, and told why.
    pub async fn start_daemon(&mut self) -> Result<()> {
        let mut failed_upgrade = None;
        if let Some(upgrade) = self.upgrade.take() {
            match self.start(&path_of(&upgrade), None).await {
                Ok(()) => {
                    self.program = Some(upgrade);
                    return Ok(());
                }
                Err(error) => failed_upgrade = Some(format!("{error:#}")),
            }
        }
        let program = self.program.as_ref().map_or("/proc/self/exe".into(), path_of);
        self.start(&program, failed_upgrade).await
    }

    async fn start(&self, program: &Path, failed_upgrade: Option<String>) -> Result<()> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let (ours, theirs) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?;
        // Nomad notices our death only when our pipes close, so the daemon must not inherit them.
        let mut child = Command::new(program)
            .arg0(BINARY)
            .arg(daemon::MODE)
            .envs([NO_MALLOC_CACHE])
            .stdin(theirs)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .context("cannot start the daemon")?;

        let channel = Channel::new(ours)?;
        let exchange = async {
            for (name, socket) in &self.sockets {
                channel.send(&ToDaemon::Socket { name: name.clone() }, Some(socket.as_fd())).await?;
            }
            channel.send(&ToDaemon::Start { settings: self.settings.clone(), failed_upgrade }, None).await?;
            channel.receive().await
        };
        let failure = match timeout(START_TIMEOUT, exchange).await {
            Ok(Ok(Some((ToPlugin::Started, _)))) => {
                tokio::spawn(async move { child.wait().await });
                return Ok(());
            }
            Ok(Ok(Some((ToPlugin::Failed { reason }, _)))) => reason,
            Ok(_) => "it ended at once".into(),
            Err(_) => format!("it took over {START_TIMEOUT:?}"),
        };
        let _ = timeout(START_TIMEOUT, child.kill()).await;
        bail!("the daemon did not start: {failure}")
    }
}
