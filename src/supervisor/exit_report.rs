//! Making sure that a task's exit is known before its supervisor ends.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use rustix::net::{SocketFlags, accept_with};

use super::protocol::{EXIT_FILE, Exit, Reply, Request};
use super::readiness::wait_readable;
use crate::ipc::{receive, send};
use crate::state::Records;
use crate::sys::path_of;
use crate::time::Moment;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const GIVE_UP_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// Where the exit is recorded. It can be reached from inside the task's root.
pub struct ExitFile {
    records: Records,
    host_root: File,
    /// Relative to `host_root`.
    run_dir: PathBuf,
}

/// The connections that are open when the task has ended.
#[derive(Default)]
pub struct Connections {
    pub watchers: Vec<OwnedFd>,
    /// Those whose request has yet to be read.
    pub unread: Vec<OwnedFd>,
}

impl ExitFile {
    pub fn open(run_dir: &Path) -> Result<Self> {
        Ok(Self {
            records: Records::open(run_dir)?,
            host_root: File::open("/")?,
            // A link on the way would later be resolved in the task's root.
            run_dir: run_dir.canonicalize()?.strip_prefix("/")?.into(),
        })
    }

    pub fn write(&self, exit: &Exit) -> Result<()> {
        if self.records.write(EXIT_FILE, exit).is_ok() {
            return Ok(());
        }
        // The directory may have been deleted and made again.
        Records::open(&path_of(&self.host_root).join(&self.run_dir))?.write(EXIT_FILE, exit)
    }
}

/// Returns once the exit is on record or a watcher has been told. If it were lost, Nomad would take a
/// finished task for a failed one and run it again.
pub fn deliver(exit: &Exit, file: &ExitFile, listener: &OwnedFd, connections: Connections) -> Result<()> {
    let Connections { watchers, mut unread } = connections;
    let mut written = file.write(exit);
    let mut is_told = false;
    for watcher in watchers {
        is_told |= send(watcher, &Reply::Exited(exit.clone()), &[]).is_ok();
    }

    let give_up_at = Moment::now() + GIVE_UP_AFTER;
    let mut retry_at = Moment::now() + RETRY_INTERVAL;
    while written.is_err() && !is_told && Moment::now() < give_up_at {
        let mut sources = vec![listener.as_fd()];
        sources.extend(unread.iter().map(AsFd::as_fd));
        let ready = wait_readable(&sources, Some(retry_at.since(Moment::now())));
        for (client, is_ready) in std::mem::take(&mut unread).into_iter().zip(&ready[1..]) {
            if *is_ready {
                is_told |= answer(&client, exit);
            } else {
                unread.push(client);
            }
        }
        if let Ok(client) = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
            unread.push(client);
        }
        if Moment::now() >= retry_at {
            written = file.write(exit);
            retry_at = Moment::now() + RETRY_INTERVAL;
        }
    }
    if is_told { Ok(()) } else { written }
}

/// Returns whether the client now knows the exit.
fn answer(client: &OwnedFd, exit: &Exit) -> bool {
    let reply = match receive(client) {
        Ok(Some((Request::Watch, _))) => return send(client, &Reply::Exited(exit.clone()), &[]).is_ok(),
        Ok(Some((Request::Signal(_) | Request::Stop(_) | Request::RefreshHostFiles, _))) => Reply::Done,
        Ok(Some((Request::Notify { .. }, _))) => Reply::NotRunning,
        Ok(Some((Request::Exec { .. } | Request::Usage, _))) => {
            Reply::Refused("the task is not running".into())
        }
        Ok(None) => return false,
        Err(error) => Reply::Refused(error.to_string()),
    };
    let _ = send(client, &reply, &[]);
    false
}
