//! The supervisor's loop: reap, answer requests, collect logs. Nothing in it waits on a peer.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SIGCHLD, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, WaitOptions, WaitStatus, kill_process, wait};

use super::child::Spawner;
use super::descendants;
use super::logs::LogStream;
use super::protocol::{Exit, KillPolicy, Launch, Notice, Reply, Request, Variables, receive, send};
use super::stop_state::{Goal, StopState};
use crate::config::Signal;
use crate::sandbox::{EmptyMountNs, Sandbox};
use crate::sys::SingleThreaded;
use crate::time::Moment;

/// Between two rounds of killing what a process left behind.
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

struct Supervisor {
    spawner: Spawner,
    argv: Vec<String>,
    accessor: Option<String>,
    null: File,
    logs: [LogStream; 2],
    main: MainProcess,
    stop_state: StopState,
    clients: Vec<Client>,
}

enum MainProcess {
    Running {
        pid: Pid,
        oom_kills_before: u64,
    },
    /// Until the last of its descendants is gone too.
    Ended(Exit),
}

struct Client {
    socket: OwnedFd,
    awaits: Awaits,
}

#[derive(PartialEq)]
enum Awaits {
    Request,
    TaskExit,
    Restart,
    ExitOf(Pid),
}

pub fn until_exit(
    single_threaded: SingleThreaded,
    launch: Launch,
    empty_ns: EmptyMountNs,
    listener: &OwnedFd,
) -> Result<Exit> {
    let Launch { argv, env, accessor, logs, plan, .. } = launch;
    let child_ended =
        SignalFd::with_flags(&SigSet::from(SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let logs = [LogStream::open(&logs, "stdout")?, LogStream::open(&logs, "stderr")?];
    let null = File::open("/dev/null")?;
    let spawner = Spawner { single_threaded, env, sandbox: Sandbox::enter(plan, empty_ns)? };
    logs.iter().filter(|log| !log.is_disabled()).try_for_each(|log| spawner.chown_to_task(log.task_end()))?;

    let main = MainProcess::Ended(Exit::Failed("not started".into()));
    let mut supervisor = Supervisor {
        spawner,
        argv,
        accessor,
        null,
        logs,
        main,
        stop_state: StopState::default(),
        clients: Vec::new(),
    };
    let exit = supervisor.start().and_then(|()| supervisor.serve(listener, &child_ended));
    supervisor.logs.into_iter().for_each(LogStream::finish);
    // On a full disk, this is all that they will get.
    for client in supervisor.clients.iter().filter(|client| client.awaits == Awaits::TaskExit) {
        exit.iter().for_each(|exit| _ = send(&client.socket, &Reply::Exited(exit.clone()), &[]));
    }
    // They must see their connections close only when the exit is on record.
    std::mem::forget(supervisor.clients);
    exit
}

impl Supervisor {
    fn start(&mut self) -> Result<()> {
        let oom_kills_before = self.spawner.sandbox.oom_kills();
        let stdio = [self.null.as_fd(), self.logs[0].task_end(), self.logs[1].task_end()];
        let pid = self.spawner.spawn(&self.argv, &Variables::new(), stdio)?;
        (self.main, self.stop_state) = (MainProcess::Running { pid, oom_kills_before }, StopState::default());
        Ok(())
    }

    fn serve(&mut self, listener: &OwnedFd, child_ended: &SignalFd) -> Result<Exit> {
        loop {
            let sources = [listener.as_fd(), child_ended.as_fd()].into_iter();
            let sources = sources.chain(self.clients.iter().map(|client| client.socket.as_fd()));
            let sources = sources.chain(self.logs.iter().filter_map(LogStream::source));
            let mut polled: Vec<_> = sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let timeout = match self.main {
                MainProcess::Running { .. } => self.stop_state.kill_at.map(|due| due.since(Moment::now())),
                MainProcess::Ended(_) => Some(SWEEP_INTERVAL),
            };
            let _ = poll(
                &mut polled,
                timeout.map_or(PollTimeout::NONE, |wait| wait.try_into().unwrap_or(PollTimeout::MAX)),
            );
            let ready: Vec<bool> = polled.iter().map(|fd| fd.any() == Some(true)).collect();
            let (has_caller, has_zombie) = (ready[0], ready[1]);
            let (clients_ready, logs_ready) = ready[2..].split_at(self.clients.len());

            for (log, _) in self.logs.iter_mut().zip(logs_ready).filter(|(_, is_ready)| **is_ready) {
                log.collect();
            }
            for (client, is_ready) in std::mem::take(&mut self.clients).into_iter().zip(clients_ready) {
                let kept = if *is_ready { self.read_request(client) } else { Some(client) };
                self.clients.extend(kept);
            }
            if has_caller
                && let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
            {
                self.clients.push(Client { socket, awaits: Awaits::Request });
            }
            if let Some(signal) = self.stop_state.escalate(Moment::now()) {
                self.signal(signal);
            }
            if has_zombie || matches!(self.main, MainProcess::Ended(_)) {
                let _ = child_ended.read_signal();
                if let Some(exit) = self.reap()? {
                    return Ok(exit);
                }
            }
        }
    }

    /// The only place that waits for a child. Returns the task's exit once nothing of it is left.
    fn reap(&mut self) -> Result<Option<Exit>> {
        let has_children = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.ended(pid, status),
                other => break other.is_ok(),
            }
        };
        match &self.main {
            MainProcess::Running { .. } => {}
            MainProcess::Ended(_) if has_children => descendants::kill_all(),
            MainProcess::Ended(exit) if self.stop_state.goal != Goal::Restart => {
                return Ok(Some(exit.clone()));
            }
            MainProcess::Ended(_) => {
                self.spawner.sandbox.reset().context("restart for a new Consul token")?;
                self.start().context("restart for a new Consul token")?;
                self.answer(Awaits::Restart, &Reply::Done);
            }
        }
        Ok(None)
    }

    fn ended(&mut self, pid: Pid, status: WaitStatus) {
        let exit = |oom_killed| match status.exit_status() {
            Some(code) => Exit::Code { code, oom_killed: oom_killed && code != 0 },
            None => Exit::Signal { signal: status.terminating_signal().unwrap_or_default(), oom_killed },
        };
        match self.main {
            MainProcess::Running { pid: main, oom_kills_before } if main == pid => {
                self.main = MainProcess::Ended(exit(
                    self.stop_state.goal == Goal::Run && self.spawner.sandbox.oom_kills() > oom_kills_before,
                ));
            }
            _ if self.clients.iter().any(|client| client.awaits == Awaits::ExitOf(pid)) => {
                self.answer(Awaits::ExitOf(pid), &Reply::Exited(exit(false)));
                descendants::kill_session(pid);
            }
            _ => {}
        }
    }

    fn answer(&mut self, awaited: Awaits, reply: &Reply) {
        for client in self.clients.extract_if(.., |client| client.awaits == awaited) {
            let _ = send(client.socket, reply, &[]);
        }
    }

    /// Reads from a client, and returns it if it has more to hear.
    fn read_request(&mut self, Client { socket, awaits }: Client) -> Option<Client> {
        if awaits != Awaits::Request {
            // After its request a client can only hang up.
            if let Awaits::ExitOf(command) = awaits {
                descendants::kill_session(command);
            }
            return None;
        }
        let handled = receive(&socket)
            .transpose()?
            .map_err(Into::into)
            .and_then(|(request, _)| self.handle(request, &socket));
        match handled {
            Ok(awaits) => awaits.map(|awaits| Client { socket, awaits }),
            Err(error) => send(socket, &Reply::Refused(format!("{error:#}")), &[]).ok().and(None),
        }
    }

    fn handle(&mut self, request: Request, client: &OwnedFd) -> Result<Option<Awaits>> {
        let reply = |reply| _ = send(client, &reply, &[]);
        match request {
            Request::Watch => {
                reply(Reply::Done);
                return Ok(Some(Awaits::TaskExit));
            }
            Request::Signal(signal) => self.signal(signal),
            Request::Stop(policy) => self.request_end(Goal::Stop, policy),
            Request::Notify { accessor, notice, variables } => {
                self.spawner.env.extend(variables);
                if self.accessor.replace(accessor.clone()) != Some(accessor) {
                    match notice {
                        Notice::Signal(signal) => self.signal(signal),
                        Notice::Restart(policy) => self.request_end(Goal::Restart, policy),
                    }
                }
                if self.stop_state.goal == Goal::Restart {
                    return Ok(Some(Awaits::Restart));
                }
            }
            Request::Exec { argv, tty, variables } => {
                let (command, ends) = self.spawner.spawn_attached(&argv, &variables, tty)?;
                let _ = send(client, &Reply::Done, &ends.iter().map(AsFd::as_fd).collect::<Vec<_>>());
                return Ok(Some(Awaits::ExitOf(command)));
            }
            Request::Usage => {
                reply(Reply::Usage(descendants::usage()));
                return Ok(None);
            }
        }
        reply(Reply::Done);
        Ok(None)
    }

    fn request_end(&mut self, goal: Goal, policy: KillPolicy) {
        // A process that has ended by itself is Nomad's to restart, and its exit must be reported.
        let is_over = matches!(self.main, MainProcess::Ended(_)) && self.stop_state.goal == Goal::Run;
        if !is_over && let Some(signal) = self.stop_state.request(goal, policy, Moment::now()) {
            self.signal(signal);
        }
    }

    /// A child keeps its id until we reap it, so this cannot reach a bystander.
    fn signal(&self, Signal(signal): Signal) {
        if let MainProcess::Running { pid, .. } = self.main
            && let Some(signal) = rustix::process::Signal::from_named_raw(signal as i32)
        {
            let _ = kill_process(pid, signal);
        }
    }
}
