//! The small process that owns one task, and outlives the daemon and the agent.
//!
//! It is this same binary, with one thread and no runtime. It reads a [`Launch`] on standard input.
//! As standard output it inherits the socket on which it answers [`Request`]s, and as standard error
//! the [`EmptyMountNs`] namespace. In a sandbox it is the first process of the task's PID namespace, so nothing
//! of the task can survive it. Its last act is to record the [`Exit`], or else to tell it to a watcher.

mod child;
mod collector;
mod descendants;
mod exit_report;
mod logs;
mod protocol;
mod readiness;
mod rotation;
mod serve;
mod stop_state;

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::SigSet;
use rustix::fs::MemfdFlags;
use rustix::process::{DumpableBehavior, getpid, set_child_subreaper, set_dumpable_behavior, setsid};
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stderr, stdin, stdout};

pub use protocol::{EXIT_FILE, Exit, KillPolicy, Launch, Logs, Notice, Reply, Request, SOCKET, Variables};

use self::exit_report::ExitFile;
use crate::sandbox::{EmptyMountNs, Sandbox};
use crate::sys::SingleThreaded;

/// The first argument of a supervisor.
pub const MODE: &str = "supervise";

/// Starts a supervisor. `label` is for people who read `ps`.
pub fn spawn(launch: &Launch, listener: OwnedFd, empty_ns: Option<&EmptyMountNs>, label: &str) -> Result<()> {
    // Not a pipe: the launch is whole before the supervisor starts, even if we die now.
    let mut input = File::from(rustix::fs::memfd_create("launch", MemfdFlags::CLOEXEC)?);
    io::Write::write_all(&mut input, &serde_json::to_vec(launch)?)?;
    input.rewind()?;
    // This names our own file even after an upgrade has replaced it.
    let mut command = Command::new("/proc/self/exe");
    // With no `current_dir`, or a static build would copy the plugin's address space to start it.
    command.arg0("nomad-driver-keeper").args([MODE, label]).env_clear();
    command.envs([crate::sys::NO_MALLOC_CACHE]);
    let empty_ns = match empty_ns {
        Some(EmptyMountNs(namespace)) => Stdio::from(namespace.try_clone()?),
        None => Stdio::null(),
    };
    let status = command.stdin(input).stdout(listener).stderr(empty_ns).status();
    let status = status.context("cannot start a supervisor")?;
    ensure!(status.success(), "the supervisor ended at once, with {status}");
    Ok(())
}

pub fn run() -> Result<()> {
    let single_threaded = SingleThreaded::claim()?;
    SigSet::all().thread_block()?;
    // Not `io::stdin()` and the like, whose buffers would stay for the task's whole life.
    let launch: Launch =
        serde_json::from_str(&io::read_to_string(File::from(stdin().try_clone_to_owned()?))?)?;
    let exit_file = ExitFile::open(&launch.run_dir)?;
    let listener = stdout().try_clone_to_owned()?;
    let empty_ns = EmptyMountNs(stderr().try_clone_to_owned()?);

    match detach(single_threaded, &launch) {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        // The daemon may be waiting for this very process to end, so it cannot stay to try again.
        Err(error) => return exit_file.write(&Exit::Failed(format!("{error:#}"))),
    }
    let (exit, connections) = serve::until_exit(single_threaded, launch, empty_ns, &listener);
    // The socket closes after this, which is how the daemon knows to look.
    exit_report::deliver(&exit, &exit_file, &listener, connections)
}

/// Forks, and returns whether this is the process that goes on.
fn detach(single_threaded: SingleThreaded, launch: &Launch) -> Result<bool> {
    Sandbox::prepare(&launch.plan)?;
    if single_threaded.fork()?.is_some() {
        return Ok(false);
    }
    setsid()?;
    set_child_subreaper(Some(getpid()))?;
    rustix::thread::set_name(c"keeper-task")?;
    if rustix::process::geteuid().is_root() {
        // Even a task that runs as root must not reach our descriptors through /proc.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    }
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null)?;
    dup2_stdout(&null)?;
    dup2_stderr(&null)?;
    Ok(true)
}
