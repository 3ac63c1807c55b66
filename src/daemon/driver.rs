//! Nomad's driver service, which the plugin forwards to us. Nomad dereferences nested messages unchecked,
//! so every reply fills them.
//!
//! When the daemon stops, a call that may be repeated ends with UNAVAILABLE, and the plugin repeats it at
//! the next daemon. A signal or a command must not be repeated, so those are finished here.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, Stream, StreamExt};
use tonic::{Request, Response, Status, Streaming};
use tracing::error;

use super::parts::Daemon;
use super::{convert, exec, fingerprint, stats};
use crate::config::{LogCollection, Signal, TaskOptions};
use crate::sandbox::Isolation;
use crate::state::DRIVER_SOCKET;
use crate::supervisor::{Exit, KillPolicy};
use crate::task::Task;
use crate::wire::driver::driver_capabilities::{FsIsolation, MountConfigs};
use crate::wire::driver::driver_server::{Driver, DriverServer};
use crate::wire::driver::network_isolation_spec::NetworkIsolationMode;
use crate::wire::driver::*;
use crate::wire::keeper::multiplex_server::MultiplexServer;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

#[derive(Clone)]
pub struct Service(pub Arc<Daemon>);

/// Ends when the daemon has stopped and the last call is answered.
pub async fn serve(daemon: Arc<Daemon>) {
    let connections = stream::repeat(daemon.sockets.clone())
        .then(async |sockets| std::io::Result::Ok(sockets.accept_stream(DRIVER_SOCKET).await));
    let server = tonic::transport::Server::builder()
        // A start or a stop can take long, and every task may be in one.
        .max_concurrent_streams(None)
        .add_service(DriverServer::new(Service(daemon.clone())).max_decoding_message_size(usize::MAX))
        .add_service(MultiplexServer::new(Service(daemon.clone())));
    if let Err(error) =
        server.serve_with_incoming_shutdown(connections, daemon.host.background.stopped()).await
    {
        error!("the driver service has failed: {error}");
    }
}

fn replaced() -> Status {
    Status::unavailable("the daemon is being replaced")
}

impl Service {
    fn task(&self, id: &str) -> Result<Task, Status> {
        match self.0.node.find(id) {
            Some(task) => Ok(task),
            None if self.0.host.background.is_stopped() => Err(replaced()),
            None => Err(Status::not_found("keeper does not know this task")),
        }
    }

    /// Goes on if the agent dies meanwhile, but not if the daemon stops.
    async fn repeatable<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> Result<T, Status> {
        self.0.host.background.spawn(work).await.expect("a panic aborts the process").ok_or_else(replaced)
    }

    fn until_stopped<T: 'static>(
        &self,
        items: impl Stream<Item = T> + Send + 'static,
    ) -> Response<Replies<T>> {
        Response::new(items.map(Ok).take_until(self.0.host.background.stopped()).boxed())
    }
}

#[tonic::async_trait]
impl Driver for Service {
    type FingerprintStream = Replies<FingerprintResponse>;
    type TaskEventsStream = Replies<DriverTaskEvent>;
    type TaskStatsStream = Replies<TaskStatsResponse>;
    type ExecTaskStreamingStream = Replies<ExecTaskStreamingResponse>;

    async fn task_config_schema(
        &self,
        _: Request<TaskConfigSchemaRequest>,
    ) -> Reply<TaskConfigSchemaResponse> {
        Ok(Response::new(TaskConfigSchemaResponse { spec: Some(convert::schema::<TaskOptions>()) }))
    }

    async fn capabilities(&self, _: Request<CapabilitiesRequest>) -> Reply<CapabilitiesResponse> {
        let options = &self.0.host.options;
        let has_root = Isolation::of(options) == Isolation::Full;
        let capabilities = DriverCapabilities {
            send_signals: true,
            exec: true,
            // Nomad then prepares nothing, keeps the agent's environment to itself, and names /local and /secrets.
            fs_isolation: if has_root { FsIsolation::Image } else { FsIsolation::None }.into(),
            network_isolation_modes: vec![
                NetworkIsolationMode::Host.into(),
                NetworkIsolationMode::Group.into(),
            ],
            mount_configs: if has_root { MountConfigs::AnyMounts } else { MountConfigs::NoMounts }.into(),
            disable_log_collection: options.log_collection == LogCollection::Driver,
            // Nomad's dynamic users are new for each allocation, and its own `artifact` cannot chown to them.
            dynamic_workload_users: false,
        };
        Ok(Response::new(CapabilitiesResponse { capabilities: Some(capabilities) }))
    }

    async fn fingerprint(&self, _: Request<FingerprintRequest>) -> Reply<Self::FingerprintStream> {
        Ok(self.until_stopped(fingerprint::stream(self.0.clone())))
    }

    async fn task_events(&self, _: Request<TaskEventsRequest>) -> Reply<Self::TaskEventsStream> {
        let events = stream::unfold(self.0.host.clone(), async |host| {
            let event = tokio::select! {
                // The next daemon does not know our events, so those that wait go out first.
                biased;
                event = tokio::task::unconstrained(host.events.next()) => event,
                () = host.background.stopped() => return None,
            };
            let event = DriverTaskEvent {
                alloc_id: event.alloc_id,
                task_name: event.task,
                timestamp: Some(event.time.into()),
                message: event.message,
            };
            Some((Ok(event), host))
        });
        Ok(Response::new(events.boxed()))
    }

    async fn start_task(&self, request: Request<StartTaskRequest>) -> Reply<StartTaskResponse> {
        let config = request.into_inner().task.unwrap_or_default();
        let (node, handle) = (self.0.node.clone(), convert::handle(&config));
        let started = self.repeatable(async move { node.start(convert::spec(config)?).await });
        started.await?.map_err(convert::start_status)?;
        Ok(Response::new(StartTaskResponse { handle: Some(handle) }))
    }

    async fn recover_task(&self, request: Request<RecoverTaskRequest>) -> Reply<RecoverTaskResponse> {
        let id =
            convert::task_id(request.into_inner().handle.unwrap_or_default()).map_err(convert::status)?;
        let node = self.0.node.clone();
        self.repeatable(async move { node.recover(&id).await }).await?.map_err(convert::status)?;
        Ok(Response::new(RecoverTaskResponse {}))
    }

    async fn wait_task(&self, request: Request<WaitTaskRequest>) -> Reply<WaitTaskResponse> {
        // An agent restores all of its allocations before it waits for any task.
        self.0.host.events.set_agent_ready(true);
        let task = self.task(&request.into_inner().task_id)?;
        let exit = tokio::select! {
            exit = task.wait() => exit,
            () = self.0.host.background.stopped() => return Err(replaced()),
        };
        let result = Some(convert::exit_result(&exit));
        let err = if let Exit::Failed(reason) = exit { reason } else { String::new() };
        Ok(Response::new(WaitTaskResponse { result, err }))
    }

    async fn signal_task(&self, request: Request<SignalTaskRequest>) -> Reply<SignalTaskResponse> {
        let SignalTaskRequest { task_id, signal } = request.into_inner();
        let signal = signal.parse().map_err(convert::status)?;
        self.task(&task_id)?.signal(signal).await.map_err(convert::status)?;
        Ok(Response::new(SignalTaskResponse {}))
    }

    async fn stop_task(&self, request: Request<StopTaskRequest>) -> Reply<StopTaskResponse> {
        let StopTaskRequest { task_id, timeout, signal } = request.into_inner();
        // Any error, even for an unknown task or signal, makes Nomad try again for minutes.
        let task = self.0.node.find(&task_id);
        let policy = KillPolicy {
            signal: signal.parse().unwrap_or(Signal::INTERRUPT),
            timeout: convert::duration(timeout),
        };
        let stop = async move {
            match task {
                Some(task) => task.stop(policy).await,
                None => Ok(()),
            }
        };
        self.repeatable(stop).await?.map_err(convert::status)?;
        Ok(Response::new(StopTaskResponse {}))
    }

    async fn destroy_task(&self, request: Request<DestroyTaskRequest>) -> Reply<DestroyTaskResponse> {
        let node = self.0.node.clone();
        self.repeatable(async move { node.destroy(&request.into_inner().task_id).await }).await?;
        Ok(Response::new(DestroyTaskResponse {}))
    }

    async fn task_stats(&self, request: Request<TaskStatsRequest>) -> Reply<Self::TaskStatsStream> {
        let TaskStatsRequest { task_id, collection_interval } = request.into_inner();
        let mhz_per_core =
            self.0.plugin.borrow().as_ref().and_then(|plugin| plugin.mhz_per_core).unwrap_or(0.0);
        let (task, interval) = (self.task(&task_id)?, convert::duration(collection_interval));
        Ok(self.until_stopped(stats::stream(task, interval, mhz_per_core)))
    }

    async fn exec_task(&self, request: Request<ExecTaskRequest>) -> Reply<ExecTaskResponse> {
        let ExecTaskRequest { task_id, command, timeout } = request.into_inner();
        let timeout = match convert::duration(timeout) {
            Duration::ZERO => Duration::MAX,
            timeout => timeout,
        };
        let session = self.task(&task_id)?.exec(command, false).await.map_err(convert::status)?;
        let (exit, stdout) = session.finish(timeout).await.map_err(convert::status)?;
        Ok(Response::new(ExecTaskResponse { stdout, result: Some(convert::exit_result(&exit)) }))
    }

    async fn exec_task_streaming(
        &self,
        request: Request<Streaming<ExecTaskStreamingRequest>>,
    ) -> Reply<Self::ExecTaskStreamingStream> {
        let mut requests = request.into_inner();
        let setup = requests.message().await?.and_then(|first| first.setup);
        let setup =
            setup.ok_or_else(|| Status::invalid_argument("the first message must name the command"))?;
        let session =
            self.task(&setup.task_id)?.exec(setup.command, setup.tty).await.map_err(convert::status)?;
        Ok(Response::new(exec::stream(session, requests, setup.tty).boxed()))
    }
}
