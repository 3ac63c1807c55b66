//! What the daemon and a supervisor say to each other.
//!
//! A supervisor runs for as long as its task, under any later daemon. So [`Request`], [`Reply`] and
//! [`Exit`] are released formats, and each message states its version. [`Launch`] is not: it only ever
//! passes between two processes of one binary.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::config::{LogOptions, Signal};
use crate::sandbox::{Plan, Usage};

pub const SOCKET: &str = "supervisor.sock";
pub const EXIT_FILE: &str = "exit.json";

pub type Variables = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub run_dir: PathBuf,
    pub argv: Vec<String>,
    pub env: Variables,
    /// Of the token that the task starts with.
    pub accessor: Option<String>,
    pub logs: Logs,
    pub plan: Plan,
}

#[derive(Serialize, Deserialize)]
pub struct Logs {
    pub alloc_dir: PathBuf,
    pub task: String,
    pub is_disabled: bool,
    /// `None` where Nomad's logmon collects them.
    pub rotation: Option<LogOptions>,
}

/// A connection carries one request.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Answered with `Done` while the task runs, and with `Exited` at its exit. A supervisor that could
    /// not record the exit answers with `Exited` alone.
    Watch,
    Signal(Signal),
    Stop(KillPolicy),
    /// If the task already knows the token with this accessor, it does nothing and is answered with
    /// `Done`, unless a restart is still under way.
    Notify {
        accessor: String,
        notice: Notice,
        variables: Variables,
    },
    /// Answered with a terminal, or with standard input, output and error; and again when the command
    /// has ended. Closing the connection kills it.
    Exec {
        argv: Vec<String>,
        tty: bool,
        variables: Variables,
    },
    Usage,
    /// The host's `resolv.conf` or `hosts` has changed. Release 0.1 refuses it, and has no copies of them.
    RefreshHostFiles,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KillPolicy {
    pub signal: Signal,
    /// After this, SIGKILL.
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Notice {
    Signal(Signal),
    /// Answered when the new process runs.
    Restart(KillPolicy),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply {
    Done,
    Exited(Exit),
    Usage(Usage),
    Refused(String),
    /// To a [`Notice::Restart`], once the new process runs. Release 0.1 answers `Done`.
    Restarted {
        /// The old process had to be killed at its timeout.
        was_killed: bool,
    },
    /// To a [`Request::Notify`]: the process has ended or is being stopped, so it got no notice, or its
    /// restart will not be finished. Release 0.1 answers `Done`, or closes the connection.
    NotRunning,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Code {
        code: i32,
        oom_killed: bool,
    },
    Signal {
        signal: i32,
        oom_killed: bool,
    },
    /// There is no status: the process could not be started, or its supervisor was lost.
    Failed(String),
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::os::unix::net::UnixDatagram;

    use serde::de::DeserializeOwned;
    use serde_json::Value as Json;

    use super::*;
    use crate::ipc::{receive, send};

    fn echo<T: Serialize + DeserializeOwned>(message: &Json) -> io::Result<Json> {
        let (theirs, ours) = UnixDatagram::pair()?;
        theirs.send(message.to_string().as_bytes())?;
        send(&ours, &receive::<T>(&ours)?.unwrap().0, &[])?;
        let mut bytes = [0; 1024];
        let length = theirs.recv(&mut bytes)?;
        Ok(serde_json::from_slice(&bytes[..length])?)
    }

    #[test]
    fn released_messages_are_understood_and_spoken() {
        for request in [1, 2].into_iter().flat_map(|format| crate::formats::samples(format, "request")) {
            assert_eq!(echo::<Request>(&request).unwrap(), request);
        }
        for reply in [1, 2].into_iter().flat_map(|format| crate::formats::samples(format, "reply")) {
            assert_eq!(echo::<Reply>(&reply).unwrap(), reply);
        }
        let later = serde_json::json!({"version": 2, "body": "done"});
        assert!(echo::<Reply>(&later).unwrap_err().to_string().contains("install the later release"));
    }
}
