//! `agent/self`, from which Nomad fingerprints Consul.

use std::time::Duration;

use hyper::StatusCode;
use serde_json::Value as Json;

use crate::proxy::message::{Response, peek, replace_body, text};

pub const PATH: &str = "/v1/agent/self";
/// Nomad's own timeout is lost with a `unix://` address, and a Consul that hangs would hang the agent's start.
const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_REPLY: usize = 4 << 20;

/// `speaks_tls` says whether we reach Consul's gRPC port with TLS.
pub async fn answer<E>(
    forward: impl Future<Output = Result<Response, E>>,
    speaks_tls: bool,
) -> Result<Response, E> {
    let whole = async {
        let mut response = forward.await?;
        let body = peek(&mut response, LARGEST_REPLY).await;
        if speaks_tls && let Some(changed) = body.and_then(|body| with_plain_grpc_port(&body)) {
            replace_body(&mut response, changed);
        }
        Ok(response)
    };
    let timed_out = || Ok(text(StatusCode::GATEWAY_TIMEOUT, "keeper: Consul has not answered in 5 s"));
    tokio::time::timeout(TIMEOUT, whole).await.unwrap_or_else(|_| timed_out())
}

/// Nomad talks to us without TLS, so it looks only at the plain gRPC port, and places no Connect job if there
/// is none. `None` if nothing needs to change.
fn with_plain_grpc_port(body: &[u8]) -> Option<String> {
    let mut agent: Json = serde_json::from_slice(body).ok()?;
    let port = |path| agent.pointer(path).and_then(Json::as_i64).filter(|port| *port > 0);
    let (None, Some(tls_port)) = (port("/DebugConfig/GRPCPort"), port("/DebugConfig/GRPCTLSPort")) else {
        return None;
    };
    agent["DebugConfig"]["GRPCPort"] = tls_port.into();
    if let Some(plain) = agent.pointer_mut("/xDS/Ports/Plaintext") {
        *plain = tls_port.into();
    }
    Some(agent.to_string())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_missing_plain_port_is_filled_in() {
        let agent = |plain: i32, tls: i32| {
            json!({"DebugConfig": {"GRPCPort": plain, "GRPCTLSPort": tls}}).to_string()
        };
        assert_eq!(with_plain_grpc_port(agent(-1, 8503).as_bytes()), Some(agent(8503, 8503)));
        assert_eq!(with_plain_grpc_port(agent(8502, 8503).as_bytes()), None);
        assert_eq!(with_plain_grpc_port(agent(-1, -1).as_bytes()), None);
    }
}
