//! What Nomad asks of every plugin, and coming to life once it has configured us.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tonic::{Request, Response, Status};
use tracing::{error, info};

use super::wire::base::base_plugin_server::BasePlugin;
use super::wire::base::*;
use super::wire::plugin::Empty;
use super::wire::plugin::grpc_controller_server::GrpcController;
use super::{DRIVER, Plugin, Service, control, convert, scrape, upgrade};
use crate::config::{self, PluginOptions};
use crate::consul::Settings;
use crate::state::{self, Lock};
use crate::task::Node;

/// The plugin before us may take a moment to let go of the state directory.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);
/// Nomad kills us 2 s after asking us to go.
const SHUTDOWN_PATIENCE: Duration = Duration::from_millis(1500);

pub struct Setup {
    pub options: PluginOptions,
    /// As Nomad sent it, and will send it to our successor.
    pub encoded: Vec<u8>,
    pub mhz_per_core: f64,
}

pub fn validate(encoded: &[u8]) -> Result<PluginOptions> {
    let options: PluginOptions = config::decode(encoded)?;
    Settings::resolve(&options.consul, crate::env::variable)?;
    Ok(options)
}

#[tonic::async_trait]
impl BasePlugin for Service {
    async fn plugin_info(
        &self,
        _: Request<PluginInfoRequest>,
    ) -> Result<Response<PluginInfoResponse>, Status> {
        Ok(Response::new(PluginInfoResponse {
            r#type: PluginType::Driver.into(),
            plugin_api_versions: vec!["v0.1.0".into()],
            plugin_version: self.0.version.into(),
            name: DRIVER.into(),
        }))
    }

    async fn config_schema(
        &self,
        _: Request<ConfigSchemaRequest>,
    ) -> Result<Response<ConfigSchemaResponse>, Status> {
        Ok(Response::new(ConfigSchemaResponse { spec: Some(convert::schema::<PluginOptions>()) }))
    }

    async fn set_config(
        &self,
        request: Request<SetConfigRequest>,
    ) -> Result<Response<SetConfigResponse>, Status> {
        let SetConfigRequest { msgpack_config: encoded, nomad_config } = request.into_inner();
        let options = validate(&encoded).map_err(|error| Status::invalid_argument(format!("{error:#}")))?;
        // Without Nomad's part this is a probe, run beside a plugin that may be at work.
        if let Some(nomad) = nomad_config
            && self.0.setup.set(Setup { options, encoded, mhz_per_core: mhz_per_core(nomad) }).is_ok()
        {
            tokio::spawn(self.0.clone().activate());
            let _ =
                tokio::time::timeout(LOCK_PATIENCE, self.0.node.subscribe().wait_for(Result::is_ok)).await;
        }
        Ok(Response::new(SetConfigResponse {}))
    }
}

#[tonic::async_trait]
impl GrpcController for Service {
    async fn shutdown(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        self.0.exit_when_quiet(SHUTDOWN_PATIENCE, || true).await;
        Ok(Response::new(Empty {}))
    }
}

impl Plugin {
    /// Until it succeeds the driver is unhealthy, and says why. Failing SetConfig would stop the agent.
    async fn activate(self: Arc<Self>) {
        let Some(Setup { options, .. }) = self.setup.get() else { return };
        let open = || {
            let lock = Lock::take(&options.state_dir.clone().unwrap_or_else(state::default_dir))?;
            Node::open(
                options.clone(),
                Settings::resolve(&options.consul, crate::env::variable)?,
                lock,
                self.events.clone(),
            )
        };
        let mut pause = Duration::from_millis(10);
        let node = loop {
            match open().map_err(|error| format!("{error:#}")) {
                Ok(node) => break node,
                Err(reason) if self.node.borrow().as_ref().err() == Some(&reason) => {}
                Err(reason) => {
                    error!("{reason}");
                    self.node.send_modify(|node| *node = Err(reason));
                }
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_secs(1));
        };
        info!(version = self.version, "keeper is ready");
        self.node.send_modify(|slot| *slot = Ok(node.clone()));
        tokio::join!(control::serve(&self, &node), scrape::serve(&node), upgrade::watch(&self, &node));
    }
}

fn mhz_per_core(nomad: NomadConfig) -> f64 {
    let topology = nomad.driver.and_then(|driver| driver.topology).unwrap_or_default();
    let speed = |core: &ClientTopologyCore| {
        [core.base_speed, core.max_speed, core.guess_speed].into_iter().find(|mhz| *mhz > 0)
    };
    let total = Some(topology.override_total_compute).filter(|total| *total > 0);
    total.unwrap_or_else(|| topology.cores.iter().filter_map(speed).sum()) as f64
        / topology.cores.len().max(1) as f64
}
