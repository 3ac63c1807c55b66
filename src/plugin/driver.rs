//! Nomad's driver service. Nomad dereferences nested messages unchecked, so every reply fills them.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::wire::driver::driver_capabilities::{FsIsolation, MountConfigs};
use super::wire::driver::driver_server::Driver;
use super::wire::driver::network_isolation_spec::NetworkIsolationMode;
use super::wire::driver::*;
use super::{Service, convert, exec, fingerprint, stats};
use crate::config::{LogCollection, Signal, TaskOptions};
use crate::sandbox::Isolation;
use crate::supervisor::{Exit, KillPolicy};
use crate::task::{Node, StartError, Task};

type Reply<T> = Result<Response<T>, Status>;
pub type Replies<T> = BoxStream<'static, Result<T, Status>>;

impl Service {
    fn node(&self) -> Result<Arc<Node>, Status> {
        self.0.node.borrow().clone().map_err(Status::failed_precondition)
    }

    pub(super) fn task(&self, id: &str) -> Result<Arc<Task>, Status> {
        self.node()?.find(id).ok_or_else(|| Status::not_found("keeper does not know this task"))
    }

    /// Runs to its end even if the agent dies meanwhile, and holds off an upgrade until then.
    async fn uninterrupted<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        let call = self.0.calls.begin();
        tokio::spawn(async move { (work.await, call).0 }).await.expect("a panic aborts the process")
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
        let options = &self
            .0
            .setup
            .get()
            .ok_or_else(|| Status::failed_precondition("keeper is not configured"))?
            .options;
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
            dynamic_workload_users: rustix::process::geteuid().is_root(),
        };
        Ok(Response::new(CapabilitiesResponse { capabilities: Some(capabilities) }))
    }

    async fn fingerprint(&self, _: Request<FingerprintRequest>) -> Reply<Self::FingerprintStream> {
        Ok(Response::new(fingerprint::stream(self.0.clone())))
    }

    async fn task_events(&self, _: Request<TaskEventsRequest>) -> Reply<Self::TaskEventsStream> {
        let events = stream::repeat(self.0.events.clone()).then(async |events| {
            let event = events.next().await;
            Ok(DriverTaskEvent {
                alloc_id: event.alloc_id,
                task_name: event.task,
                timestamp: Some(event.time.into()),
                message: event.message,
            })
        });
        Ok(Response::new(events.boxed()))
    }

    async fn start_task(&self, request: Request<StartTaskRequest>) -> Reply<StartTaskResponse> {
        let config = request.into_inner().task.unwrap_or_default();
        let (node, task) = (self.0.node.borrow().clone(), config.clone());
        let start = async move { node.map_err(StartError::MayPass)?.start(convert::spec(task)?).await };
        self.uninterrupted(start).await.map_err(convert::start_status)?;
        Ok(Response::new(StartTaskResponse { handle: Some(convert::handle(config)) }))
    }

    async fn recover_task(&self, request: Request<RecoverTaskRequest>) -> Reply<RecoverTaskResponse> {
        let id =
            convert::task_id(request.into_inner().handle.unwrap_or_default()).map_err(convert::status)?;
        let node = self.node()?;
        self.uninterrupted(async move { node.recover(&id).await }).await.map_err(convert::status)?;
        Ok(Response::new(RecoverTaskResponse {}))
    }

    async fn wait_task(&self, request: Request<WaitTaskRequest>) -> Reply<WaitTaskResponse> {
        // An agent restores all of its allocations before it waits for any task.
        self.0.events.set_heard(true);
        let task = self.task(&request.into_inner().task_id)?;
        let exit = task.wait().await;
        let result = Some(convert::exit_result(&exit));
        Ok(Response::new(WaitTaskResponse {
            result,
            err: if let Exit::Failed(reason) = exit { reason } else { String::new() },
        }))
    }

    async fn signal_task(&self, request: Request<SignalTaskRequest>) -> Reply<SignalTaskResponse> {
        let SignalTaskRequest { task_id, signal } = request.into_inner();
        let task = self.task(&task_id)?;
        self.uninterrupted(async move { task.signal(signal.parse()?).await })
            .await
            .map_err(convert::status)?;
        Ok(Response::new(SignalTaskResponse {}))
    }

    async fn stop_task(&self, request: Request<StopTaskRequest>) -> Reply<StopTaskResponse> {
        let StopTaskRequest { task_id, timeout, signal } = request.into_inner();
        // Any error, even for an unknown task or signal, makes Nomad try again for minutes.
        if let Ok(task) = self.task(&task_id) {
            let ending = KillPolicy {
                signal: signal.parse().unwrap_or(Signal::INTERRUPT),
                timeout: convert::duration(timeout),
            };
            self.uninterrupted(async move { task.stop(ending).await }).await.map_err(convert::status)?;
        }
        Ok(Response::new(StopTaskResponse {}))
    }

    async fn destroy_task(&self, request: Request<DestroyTaskRequest>) -> Reply<DestroyTaskResponse> {
        let node = self.node()?;
        self.uninterrupted(async move { node.destroy(&request.into_inner().task_id).await }).await;
        Ok(Response::new(DestroyTaskResponse {}))
    }

    async fn task_stats(&self, request: Request<TaskStatsRequest>) -> Reply<Self::TaskStatsStream> {
        let TaskStatsRequest { task_id, collection_interval } = request.into_inner();
        let mhz_per_core = self.0.setup.get().map_or(0.0, |setup| setup.mhz_per_core);
        Ok(Response::new(stats::stream(
            self.task(&task_id)?,
            task_id,
            convert::duration(collection_interval),
            mhz_per_core,
        )))
    }

    async fn exec_task(&self, request: Request<ExecTaskRequest>) -> Reply<ExecTaskResponse> {
        let ExecTaskRequest { task_id, command, timeout } = request.into_inner();
        let task = self.task(&task_id)?;
        let timeout = Some(convert::duration(timeout))
            .filter(|timeout| !timeout.is_zero())
            .unwrap_or(std::time::Duration::MAX);
        let (exit, stdout) = async { task.exec(command, false).await?.finish(timeout).await }
            .await
            .map_err(convert::status)?;
        Ok(Response::new(ExecTaskResponse { stdout, result: Some(convert::exit_result(&exit)) }))
    }

    async fn exec_task_streaming(
        &self,
        request: Request<Streaming<ExecTaskStreamingRequest>>,
    ) -> Reply<Self::ExecTaskStreamingStream> {
        exec::stream(self, request.into_inner()).await.map(Response::new)
    }
}
