//! Telling a login of Nomad's from any other. Consul verifies the JWT; we only read whose it says it is.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::proxy::message::Request;
use crate::proxy::registrations::scope_of;
use crate::secret::Secret;
use crate::state::{LoginSpec, Owner};

/// Stands for the node's id, which older Nomads leave out of a login.
pub const UNNAMED_NODE: &str = "unnamed-node";
/// Consul takes a JWT with no expiry for this long after it was issued.
const LIFE_WITHOUT_EXPIRY_SECONDS: i64 = 150;
const LARGEST_LOGIN: usize = 64 * 1024;

pub struct NomadLogin {
    pub spec: LoginSpec,
    pub jwt: Secret,
    /// In seconds since the epoch.
    pub jwt_expires_at: i64,
    pub meta: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct LoginBody {
    auth_method: String,
    bearer_token: Secret,
    meta: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Claims {
    sub: String,
    nomad_namespace: String,
    nomad_job_id: String,
    nomad_allocation_id: String,
    nomad_task: Option<String>,
    nomad_service: Option<String>,
    iat: i64,
    exp: Option<i64>,
}

impl NomadLogin {
    /// `None` for a login that is not to be kept. A task that logs in by itself also logs out by itself,
    /// and that must not end the token that Nomad holds for it.
    pub fn parse(request: &Request) -> Option<Self> {
        let body = request.buffered().filter(|body| body.len() <= LARGEST_LOGIN)?;
        let LoginBody { auth_method, bearer_token: jwt, meta } = serde_json::from_slice(body).ok()?;
        if !meta.get("requested_by")?.starts_with("nomad_") || request.query("dc").is_some() {
            return None;
        }
        let claims: Claims = jsonwebtoken::dangerous::insecure_decode_claims(jwt.expose()).ok()?;
        let is_task = claims.nomad_service.is_none();
        let owner = Owner {
            node_id: meta.get("node_id").map_or(UNNAMED_NODE, String::as_str).to_owned(),
            namespace: claims.nomad_namespace,
            job: claims.nomad_job_id,
            alloc_id: claims.nomad_allocation_id,
            task: claims.nomad_service.map(|service| format!("service:{service}")).or(claims.nomad_task)?,
        };
        let spec = LoginSpec {
            owner: owner.into(),
            subject: claims.sub,
            auth_method,
            scope: scope_of(request),
            is_task,
        };
        let jwt_expires_at = claims.exp.unwrap_or(claims.iat.saturating_add(LIFE_WITHOUT_EXPIRY_SECONDS));
        Some(Self { spec, jwt, jwt_expires_at, meta })
    }
}
