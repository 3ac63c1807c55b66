//! What Nomad asks of every plugin.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::session::Sessions;
use crate::DRIVER;
use crate::config::PluginOptions;
use crate::daemon::{parse_options, schema};
use crate::wire::base::base_plugin_server::BasePlugin;
use crate::wire::base::*;
use crate::wire::plugin::Empty;
use crate::wire::plugin::grpc_controller_server::GrpcController;

/// Above the longest that replacing a daemon takes.
const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
/// The plugin before us may take a moment to let go of the state directory.
const RETRY_TIMEOUT: Duration = Duration::from_secs(3);
/// Nomad kills us 2 s after asking us to go.
const EXIT_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Base {
    version: &'static str,
    socket: PathBuf,
    sessions: Arc<Sessions>,
    is_configured: AtomicBool,
}

impl Base {
    pub fn new(version: &'static str, socket: PathBuf, sessions: Arc<Sessions>) -> Self {
        Self { version, socket, sessions, is_configured: AtomicBool::new(false) }
    }

    /// Calls to WaitTask stay unanswered. If one daemon has just stopped, the next is started first, since
    /// nobody else would start it.
    pub async fn exit(&self) -> ! {
        let _ = std::fs::remove_file(&self.socket);
        if self.is_configured.load(Relaxed) {
            let _ = timeout(EXIT_TIMEOUT, self.sessions.until_settled()).await;
        }
        std::process::exit(0)
    }
}

#[tonic::async_trait]
impl BasePlugin for Base {
    async fn plugin_info(
        &self,
        _: Request<PluginInfoRequest>,
    ) -> Result<Response<PluginInfoResponse>, Status> {
        Ok(Response::new(PluginInfoResponse {
            r#type: PluginType::Driver.into(),
            plugin_api_versions: vec!["v0.1.0".into()],
            plugin_version: self.version.into(),
            name: DRIVER.into(),
        }))
    }

    async fn config_schema(
        &self,
        _: Request<ConfigSchemaRequest>,
    ) -> Result<Response<ConfigSchemaResponse>, Status> {
        Ok(Response::new(ConfigSchemaResponse { spec: Some(schema::<PluginOptions>()) }))
    }

    /// An error here stops the agent, so only bad options give one. Without a daemon the driver is unhealthy.
    async fn set_config(
        &self,
        request: Request<SetConfigRequest>,
    ) -> Result<Response<SetConfigResponse>, Status> {
        let SetConfigRequest { msgpack_config: config, nomad_config } = request.into_inner();
        let options =
            parse_options(&config).map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        // Without Nomad's part of the config, this launch is only a probe. Nomad looks for Consul between its
        // probes and the real launch, so the relay must be there by then.
        let mhz_per_core = nomad_config.map(mhz_per_core);
        let is_probe = mhz_per_core.is_none();
        if (!is_probe || options.relay) && !self.is_configured.swap(true, Relaxed) {
            tokio::spawn(self.sessions.clone().run(options.state_dir(), config, mhz_per_core));
            let _ = timeout(ATTACH_TIMEOUT, self.sessions.until_settled()).await;
            let _ = timeout(RETRY_TIMEOUT, self.sessions.until_attached()).await;
        }
        Ok(Response::new(SetConfigResponse {}))
    }
}

#[tonic::async_trait]
impl GrpcController for Base {
    async fn shutdown(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        self.exit().await
    }
}

fn mhz_per_core(nomad: NomadConfig) -> f64 {
    let topology = nomad.driver.and_then(|driver| driver.topology).unwrap_or_default();
    let speed = |core: &ClientTopologyCore| {
        [core.base_speed, core.max_speed, core.guess_speed].into_iter().find(|mhz| *mhz > 0)
    };
    let total = match topology.override_total_compute {
        0 => topology.cores.iter().filter_map(speed).sum(),
        total => total,
    };
    total as f64 / topology.cores.len().max(1) as f64
}
