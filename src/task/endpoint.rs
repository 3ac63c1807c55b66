//! Opening and closing a task's endpoint.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::host::Host;
use crate::delivery::Delivery;
use crate::proxy::{EndpointTask, bind_in_network, bind_in_secrets};
use crate::state::{Listen, TokenSpec};
use crate::task_dir::{IdentityNames, token_ownership};

/// Blocks. It does nothing for an endpoint that is open, and for a task that has none or has ended.
pub fn open(host: &Host, spec: &TokenSpec, delivery: &Delivery, task: Arc<dyn EndpointTask>) -> Result<()> {
    let Some(endpoint) = spec.endpoint.as_ref().filter(|_| !delivery.has_task_ended()) else { return Ok(()) };
    let bind = || match &endpoint.listen {
        Listen::Socket { .. } => {
            let identity = IdentityNames(spec.identity.clone());
            let readers = token_ownership(&spec.dir, &identity, spec.files.readers)?;
            bind_in_secrets(&spec.dir.open()?.enter("secrets")?, readers)
        }
        Listen::Tcp { address, network } => bind_in_network(network.as_deref(), *address),
    };
    host.endpoints.open(endpoint, task, bind).context("endpoint")?;
    // If it has ended meanwhile, it found nothing to close.
    if delivery.has_task_ended() {
        host.endpoints.close(endpoint);
    }
    Ok(())
}

pub async fn close_when_ended(host: &Host, spec: &TokenSpec, delivery: &Delivery) {
    if let Some(endpoint) = &spec.endpoint {
        delivery.credential.until(|| delivery.has_task_ended()).await;
        host.endpoints.close(endpoint);
    }
}
