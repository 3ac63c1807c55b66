//! Starting a process inside the sandbox: the task's own, or one for `nomad alloc exec`.

use std::convert::Infallible;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::SigSet;
use rustix::fs::{Mode, OFlags};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Pid, Signal, kill_process};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};

use super::protocol::Variables;
use super::readiness::wait_readable;
use crate::sandbox::{Sandbox, find_on_path};
use crate::sys::{self, SingleThreaded};

/// A task can stop a child of its own user before it has run its command.
const START_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Spawner {
    pub single_threaded: SingleThreaded,
    pub sandbox: Sandbox,
    pub env: Variables,
}

impl Spawner {
    /// The child leads a session of its own. When this returns, it runs `argv`.
    pub fn spawn(&self, argv: &[String], variables: &Variables, stdio: [BorrowedFd; 3]) -> Result<Pid> {
        let (command, args) = argv.split_first().context("name a command to run")?;
        let (outcome, report) = pipe_with(PipeFlags::CLOEXEC)?;
        let report = File::from(report);
        let Some(child) = self.single_threaded.fork()? else {
            if let Err(error) = self.prepare(stdio) {
                SingleThreaded::abandon_child(&report, &error);
            }
            self.single_threaded.finish_child(&report, || match self.exec(command, args, variables) {
                Err(error) => error,
            })
        };
        drop(report);
        if wait_readable(&[outcome.as_fd()], Some(START_TIMEOUT)) == [false] {
            kill_process(child, Signal::KILL)?;
            bail!("{command:?} did not start within 10 s; look for a hung file system");
        }
        let failure = io::read_to_string(File::from(outcome))?;
        ensure!(failure.is_empty(), failure);
        Ok(child)
    }

    /// Also returns our ends: the terminal's, or those of standard input, output and error.
    pub fn spawn_attached(
        &self,
        argv: &[String],
        variables: &Variables,
        tty: bool,
    ) -> Result<(Pid, Vec<OwnedFd>)> {
        if tty {
            let ours = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
            unlockpt(&ours)?;
            let theirs = rustix::fs::open(
                ptsname(&ours, [])?,
                OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC,
                Mode::empty(),
            )?;
            self.chown_to_task(&theirs)?;
            return Ok((self.spawn(argv, variables, [theirs.as_fd(); 3])?, vec![ours]));
        }
        let (stdin, input) = pipe_with(PipeFlags::CLOEXEC)?;
        let (output, stdout) = pipe_with(PipeFlags::CLOEXEC)?;
        let (errors, stderr) = pipe_with(PipeFlags::CLOEXEC)?;
        let theirs = [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()];
        for end in theirs {
            self.chown_to_task(end)?;
        }
        Ok((self.spawn(argv, variables, theirs)?, vec![input, output, errors]))
    }

    /// So that the task can open it again as `/dev/stdout`.
    pub fn chown_to_task(&self, stream: impl AsFd) -> io::Result<()> {
        fchown(stream, Some(self.sandbox.user.uid), None)
    }

    fn prepare(&self, [stdin, stdout, stderr]: [BorrowedFd; 3]) -> Result<()> {
        rustix::process::setsid()?;
        if rustix::termios::isatty(stdin) {
            rustix::process::ioctl_tiocsctty(stdin)?;
        }
        rustix::stdio::dup2_stdin(stdin)?;
        rustix::stdio::dup2_stdout(stdout)?;
        rustix::stdio::dup2_stderr(stderr)?;
        self.sandbox.confine()?;
        // After the change of user, which clears it.
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        sys::restore_default_signals();
        Ok(SigSet::empty().thread_set_mask()?)
    }

    fn exec(&self, command: &str, args: &[String], variables: &Variables) -> Result<Infallible> {
        let program = self.find(command);
        self.sandbox.enter_work_dir()?;
        let error = Command::new(&program).args(args).env_clear().envs(&self.env).envs(variables).exec();
        if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::PermissionDenied) {
            self.check(&program).with_context(|| format!("cannot run {command:?}"))?;
        }
        if error.kind() == io::ErrorKind::NotFound {
            bail!(
                "cannot run {command:?}: the task has no dynamic loader for it; `ldd` names the one that it needs"
            );
        }
        bail!("cannot run {command:?}: {error}")
    }

    /// After a failure: names its cause.
    fn check(&self, program: &Path) -> Result<()> {
        let program = match program.to_str() {
            Some(name) if !name.contains('/') => {
                find_on_path(name, self.env.get("PATH").map_or("", String::as_str))?
            }
            _ => std::path::absolute(program)?,
        };
        self.sandbox.program_paths.check(&program, Some(&self.sandbox.user))
    }

    /// Like Nomad's own drivers: in `local/`, in the task's directory, and only then on `PATH`.
    fn find(&self, command: &str) -> PathBuf {
        let home = &self.sandbox.home;
        [home.join("local").join(command), home.join(command)]
            .into_iter()
            .find(|path| path.is_file())
            .unwrap_or(command.into())
    }
}
