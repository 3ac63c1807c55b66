//! The daemon's listening sockets, in the state directory and at tasks' endpoints. They outlive a daemon: the plugin keeps a copy of each
//! and gives it to the next, so that connections queue in between and none is refused.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::net::{
    AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType, accept_with, bind, listen, shutdown,
    socket_with,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::sync::watch;
use tracing::warn;

use crate::state::Records;

pub const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// The kernel lowers it to `net.core.somaxconn`.
pub const BACKLOG: i32 = 65_535;

/// By name. For a socket in the state directory that is its path there, which ends in `.sock`.
pub type Listeners = BTreeMap<String, Arc<AsyncFd<OwnedFd>>>;

pub struct Sockets {
    state_dir: PathBuf,
    /// From the daemon before us, until each is claimed.
    inherited: Mutex<BTreeMap<String, OwnedFd>>,
    listeners: watch::Sender<Listeners>,
}

impl Sockets {
    pub fn new(state_dir: &Path, inherited: BTreeMap<String, OwnedFd>) -> Self {
        Self { state_dir: state_dir.into(), inherited: inherited.into(), listeners: watch::Sender::default() }
    }

    pub fn state_dir(&self) -> &Path {
        &self.state_dir
    }

    pub fn listen(&self, name: &str, kind: SocketType) -> Result<()> {
        let path = self.state_dir.join(name);
        let inherited = self.inherited.lock().remove(name);
        let open = || -> Result<_> {
            let socket = match inherited {
                Some(socket) if path.exists() => socket,
                _ => self.bind(name, kind)?,
            };
            // For an inherited socket, this makes us the peer that its clients see.
            listen(&socket, BACKLOG)?;
            Ok(crate::sys::async_fd(socket)?)
        };
        let listener = Arc::new(open().with_context(|| format!("cannot listen on {path:?}"))?);
        self.listeners.send_modify(|all| _ = all.insert(name.into(), listener));
        Ok(())
    }

    /// For a socket outside the state directory. `bind` makes it, unless the daemon before us left it.
    pub fn keep(&self, name: &str, bind: impl FnOnce() -> Result<OwnedFd>) -> Result<Arc<AsyncFd<OwnedFd>>> {
        let inherited = self.inherited.lock().remove(name);
        let listener = Arc::new(crate::sys::async_fd(inherited.map_or_else(bind, Ok)?)?);
        self.listeners.send_modify(|all| _ = all.insert(name.into(), listener.clone()));
        Ok(listener)
    }

    /// It stops listening at once, although the plugin has yet to drop its copy.
    pub fn close(&self, name: &str) {
        self.listeners.send_modify(|all| {
            if let Some(listener) = all.remove(name) {
                let _ = shutdown(listener.get_ref(), Shutdown::Both);
            }
        });
    }

    fn bind(&self, name: &str, kind: SocketType) -> Result<OwnedFd> {
        let records = Records::open(&self.state_dir)?;
        records.remove(name);
        let socket = socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
        bind(&socket, &SocketAddrUnix::new(records.short_path(name))?)?;
        Ok(socket)
    }

    /// Closes what the daemon before us listened on and we do not, as its options were different.
    pub fn close_unclaimed(&self) {
        for name in
            std::mem::take(&mut *self.inherited.lock()).into_keys().filter(|name| is_in_state_dir(name))
        {
            let _ = std::fs::remove_file(self.state_dir.join(name));
        }
    }

    /// Binds anew each socket whose file was deleted.
    pub fn restore(&self) -> Result<()> {
        let listeners = self.listeners.borrow().clone();
        for (name, listener) in listeners {
            if is_in_state_dir(&name) && !self.state_dir.join(&name).exists() {
                self.listen(&name, rustix::net::sockopt::socket_type(listener.get_ref())?)?;
            }
        }
        Ok(())
    }

    pub fn close_all(&self) {
        self.listeners.send_replace(Listeners::new());
    }

    pub fn subscribe(&self) -> watch::Receiver<Listeners> {
        self.listeners.subscribe()
    }

    pub async fn accept(&self, name: &str) -> OwnedFd {
        let mut listeners = self.subscribe();
        loop {
            let Some(listener) = listeners.borrow_and_update().get(name).cloned() else {
                let _ = listeners.changed().await;
                continue;
            };
            tokio::select! {
                biased;
                _ = listeners.changed() => {}
                socket = accept_on(&listener, name) => return socket,
            }
        }
    }

    pub async fn accept_stream(&self, name: &str) -> UnixStream {
        loop {
            if let Ok(stream) = UnixStream::from_std(self.accept(name).await.into()) {
                return stream;
            }
        }
    }
}

fn is_in_state_dir(name: &str) -> bool {
    name.ends_with(".sock")
}

/// `name` is for the log.
pub async fn accept_on(listener: &AsyncFd<OwnedFd>, name: &str) -> OwnedFd {
    loop {
        match listener.async_io(Interest::READABLE, |listener| Ok(accept_with(listener, FLAGS)?)).await {
            Ok(socket) => return socket,
            // It has been shut down, and our caller is about to hear of that.
            Err(error) if error.kind() == std::io::ErrorKind::InvalidInput => {}
            Err(error) => warn!("cannot accept a connection on {name}: {error}"),
        }
        // Most likely we are out of descriptors, which takes a moment to change.
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Connects to a stream socket in the state directory, however long its path is.
pub async fn connect(state_dir: &Path, name: &str) -> Result<UnixStream> {
    let records = Records::open(state_dir)?;
    Ok(UnixStream::connect(records.short_path(name)).await?)
}
