//! The supervisor's loop: reap, answer requests, collect logs. Nothing in it waits on a peer.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::signal::{SIGCHLD, SigSet};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Pid, WaitOptions, WaitStatus, kill_process, wait};

use super::child::Spawner;
use super::descendants;
use super::exit_report::Connections;
use super::logs::LogStream;
use super::protocol::{Exit, KillPolicy, Launch, Notice, Reply, Request, Variables};
use super::readiness::wait_readable;
use super::stop_state::{Goal, StopState};
use crate::config::Signal;
use crate::ipc::{receive, send};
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
    child_ended: SignalFd,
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
    is_readable: bool,
}

/// What becomes of a connection after its request.
enum Next {
    Reply(Reply),
    Wait(Awaits),
}

#[derive(PartialEq)]
enum Awaits {
    Request,
    TaskExit,
    Restart,
    ExitOf(Pid),
}

/// Runs the task until nothing of it is left.
pub fn until_exit(
    single_threaded: SingleThreaded,
    launch: Launch,
    empty_ns: EmptyMountNs,
    listener: &OwnedFd,
) -> (Exit, Connections) {
    let failed = |error: anyhow::Error| Exit::Failed(format!("{error:#}"));
    let mut supervisor = match Supervisor::new(single_threaded, launch, empty_ns) {
        Ok(supervisor) => supervisor,
        Err(error) => return (failed(error), Connections::default()),
    };
    let exit = supervisor.serve(listener).unwrap_or_else(failed);
    (exit, supervisor.finish())
}

impl Supervisor {
    fn new(single_threaded: SingleThreaded, launch: Launch, empty_ns: EmptyMountNs) -> Result<Self> {
        let Launch { argv, env, accessor, logs, plan, .. } = launch;
        let child_ended =
            SignalFd::with_flags(&SigSet::from(SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        let logs = [LogStream::open(&logs, "stdout")?, LogStream::open(&logs, "stderr")?];
        let null = File::open("/dev/null")?;
        let spawner = Spawner { single_threaded, env, sandbox: Sandbox::enter(plan, empty_ns)? };
        for log in &logs {
            if !log.is_disabled() {
                spawner.chown_to_task(log.task_end())?;
            }
        }
        Ok(Self {
            spawner,
            argv,
            accessor,
            null,
            child_ended,
            logs,
            main: MainProcess::Ended(Exit::Failed("not started".into())),
            stop_state: StopState::default(),
            clients: Vec::new(),
        })
    }

    fn serve(&mut self, listener: &OwnedFd) -> Result<Exit> {
        self.start()?;
        // Making the sandbox took more memory than the rest of our life will.
        crate::sys::return_free_memory();
        loop {
            let until_retry = self.spawner.sandbox.retry_host_files();
            let mut sources = vec![listener.as_fd(), self.child_ended.as_fd()];
            sources.extend(self.clients.iter().map(|client| client.socket.as_fd()));
            sources.extend(self.logs.iter().filter_map(LogStream::source));
            let timeout = match self.main {
                MainProcess::Running { .. } => self.stop_state.kill_at.map(|due| due.since(Moment::now())),
                MainProcess::Ended(_) => Some(SWEEP_INTERVAL),
            };
            let ready = wait_readable(&sources, timeout.into_iter().chain(until_retry).min());
            let has_caller = ready[0];
            let has_zombie = ready[1];
            let (clients_ready, logs_ready) = ready[2..].split_at(self.clients.len());
            for (client, is_ready) in self.clients.iter_mut().zip(clients_ready) {
                client.is_readable = *is_ready;
            }

            for (log, is_ready) in self.logs.iter_mut().zip(logs_ready) {
                if *is_ready {
                    log.collect();
                }
            }
            // Reaping precedes requests, or a restart would hide the exit of a process that has just ended.
            if (has_zombie || !self.is_running())
                && let Some(exit) = self.reap()?
            {
                return Ok(exit);
            }
            while let Some(index) = self.clients.iter().position(|client| client.is_readable) {
                let client = self.clients.remove(index);
                self.read_request(client);
            }
            if has_caller
                && let Ok(socket) = accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
            {
                self.keep(socket, Awaits::Request);
            }
            if self.is_running()
                && let Some(signal) = self.stop_state.escalate(Moment::now())
            {
                self.signal(signal);
            }
        }
    }

    fn finish(mut self) -> Connections {
        // Only a restart that failed leaves any.
        self.answer(Awaits::Restart, &Reply::NotRunning);
        for log in self.logs {
            log.finish();
        }
        let mut connections = Connections::default();
        for client in self.clients {
            match client.awaits {
                Awaits::TaskExit => connections.watchers.push(client.socket),
                Awaits::Request => connections.unread.push(client.socket),
                Awaits::Restart | Awaits::ExitOf(_) => {}
            }
        }
        connections
    }

    fn is_running(&self) -> bool {
        matches!(self.main, MainProcess::Running { .. })
    }

    /// Whether the process has ended by itself or is being stopped, and so will not be restarted by us.
    fn is_ending(&self) -> bool {
        match self.stop_state.goal {
            Goal::Run => !self.is_running(),
            Goal::Restart => false,
            Goal::Stop => true,
        }
    }

    fn start(&mut self) -> Result<()> {
        let oom_kills_before = self.spawner.sandbox.oom_kills();
        let stdio = [self.null.as_fd(), self.logs[0].task_end(), self.logs[1].task_end()];
        let pid = self.spawner.spawn(&self.argv, &Variables::new(), stdio)?;
        self.main = MainProcess::Running { pid, oom_kills_before };
        self.stop_state = StopState::default();
        Ok(())
    }

    fn restart(&mut self) -> Result<()> {
        let was_killed = self.stop_state.was_killed;
        self.spawner.sandbox.reset()?;
        self.start()?;
        self.answer(Awaits::Restart, &Reply::Restarted { was_killed });
        Ok(())
    }

    /// The only place that waits for a child. Returns the task's exit once nothing of it is left.
    fn reap(&mut self) -> Result<Option<Exit>> {
        let _ = self.child_ended.read_signal();
        let has_children = loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) => self.on_child_exit(pid, status),
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        let MainProcess::Ended(exit) = &self.main else { return Ok(None) };
        if has_children {
            descendants::kill_all();
        } else if self.stop_state.goal == Goal::Restart {
            self.restart().context("restart for a new Consul token")?;
        } else {
            return Ok(Some(exit.clone()));
        }
        Ok(None)
    }

    fn on_child_exit(&mut self, pid: Pid, status: WaitStatus) {
        if let MainProcess::Running { pid: main, oom_kills_before } = self.main
            && main == pid
        {
            let ended_unasked = self.stop_state.goal == Goal::Run;
            let oom_killed = ended_unasked && self.spawner.sandbox.oom_kills() > oom_kills_before;
            self.main = MainProcess::Ended(exit_of(status, oom_killed));
        } else if self.clients.iter().any(|client| client.awaits == Awaits::ExitOf(pid)) {
            self.answer(Awaits::ExitOf(pid), &Reply::Exited(exit_of(status, false)));
            descendants::kill_session(pid);
        }
    }

    fn keep(&mut self, socket: OwnedFd, awaits: Awaits) {
        self.clients.push(Client { socket, awaits, is_readable: false });
    }

    /// Answers all clients that await this, and closes their connections.
    fn answer(&mut self, awaited: Awaits, reply: &Reply) {
        for client in self.clients.extract_if(.., |client| client.awaits == awaited) {
            let _ = send(client.socket, reply, &[]);
        }
    }

    fn read_request(&mut self, Client { socket, awaits, .. }: Client) {
        // After its request a client can only hang up.
        match awaits {
            Awaits::Request => {}
            Awaits::ExitOf(command) => return descendants::kill_session(command),
            Awaits::TaskExit | Awaits::Restart => return,
        }
        let handled = match receive(&socket) {
            Ok(Some((request, _))) => self.handle(request, &socket),
            Ok(None) => return,
            Err(error) => Err(error.into()),
        };
        match handled {
            Ok(Next::Wait(awaits)) => self.keep(socket, awaits),
            Ok(Next::Reply(reply)) => _ = send(socket, &reply, &[]),
            Err(error) => _ = send(socket, &Reply::Refused(format!("{error:#}")), &[]),
        }
    }

    fn handle(&mut self, request: Request, client: &OwnedFd) -> Result<Next> {
        match request {
            Request::Watch => {
                let _ = send(client, &Reply::Done, &[]);
                // They may have changed while no daemon knew of us.
                self.spawner.sandbox.refresh_host_files();
                Ok(Next::Wait(Awaits::TaskExit))
            }
            Request::Signal(signal) => {
                self.signal(signal);
                Ok(Next::Reply(Reply::Done))
            }
            Request::Stop(policy) => {
                self.request_end(Goal::Stop, policy);
                self.answer(Awaits::Restart, &Reply::NotRunning);
                Ok(Next::Reply(Reply::Done))
            }
            Request::Notify { accessor, notice, variables } => Ok(self.notify(accessor, notice, variables)),
            Request::Exec { argv, tty, variables } => {
                let (command, ends) = self.spawner.spawn_attached(&argv, &variables, tty)?;
                let ends: Vec<_> = ends.iter().map(AsFd::as_fd).collect();
                let _ = send(client, &Reply::Done, &ends);
                Ok(Next::Wait(Awaits::ExitOf(command)))
            }
            Request::RefreshHostFiles => {
                self.spawner.sandbox.refresh_host_files();
                Ok(Next::Reply(Reply::Done))
            }
            Request::Usage => Ok(Next::Reply(Reply::Usage(descendants::usage()))),
        }
    }

    fn notify(&mut self, accessor: String, notice: Notice, variables: Variables) -> Next {
        // A process that has ended by itself is Nomad's to restart, and its exit must be reported.
        if self.is_ending() {
            return Next::Reply(Reply::NotRunning);
        }
        self.spawner.env.extend(variables);
        let is_new_token = self.accessor.as_ref() != Some(&accessor);
        self.accessor = Some(accessor);
        if is_new_token {
            match notice {
                Notice::Signal(signal) => self.signal(signal),
                Notice::Restart(policy) => self.request_end(Goal::Restart, policy),
            }
        }
        if matches!(notice, Notice::Restart(_)) && self.stop_state.goal == Goal::Restart {
            return Next::Wait(Awaits::Restart);
        }
        Next::Reply(Reply::Done)
    }

    fn request_end(&mut self, goal: Goal, policy: KillPolicy) {
        if let Some(signal) = self.stop_state.request(goal, policy, Moment::now()) {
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

fn exit_of(status: WaitStatus, oom_killed: bool) -> Exit {
    match status.exit_status() {
        Some(code) => Exit::Code { code, oom_killed: oom_killed && code != 0 },
        None => Exit::Signal { signal: status.terminating_signal().unwrap_or_default(), oom_killed },
    }
}
