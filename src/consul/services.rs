//! Services and their checks on the local agent.

use std::collections::{BTreeMap, BTreeSet};

use reqwest::Method;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::agent::Agent;
use crate::fault::Fault;
use crate::secret::Secret;
use crate::state::{Registration, Token};

/// In the shape that Consul's API takes.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Service {
    #[serde(rename = "ID")]
    pub id: String,
    pub name: String,
    pub address: String,
    pub port: u16,
    pub tags: Vec<String>,
    pub meta: BTreeMap<String, String>,
    pub checks: Vec<Check>,
}

/// One of `http`, `tcp` and `grpc` is set; Consul reads an empty string as absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Check {
    #[serde(rename = "CheckID")]
    pub id: String,
    pub name: String,
    pub interval: String,
    pub timeout: String,
    #[serde(rename = "HTTP")]
    pub http: String,
    pub method: String,
    #[serde(rename = "TCP")]
    pub tcp: String,
    #[serde(rename = "GRPC")]
    pub grpc: String,
    #[serde(rename = "GRPCUseTLS")]
    pub grpc_use_tls: bool,
    #[serde(rename = "TLSSkipVerify")]
    pub tls_skip_verify: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct FailingCheck {
    pub name: String,
    pub service_name: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    /// Empty until the check has run once.
    pub output: String,
}

impl Agent {
    /// Checks that others have added to the service stay, such as that of `consul maint`.
    pub async fn register(&self, token: &Token, service: &Registration) -> Result<(), Fault> {
        self.put_definition(token, service, "service", &service.body).await?;
        for (check, _) in service.checks.values() {
            self.put_definition(token, service, "check", check).await?;
        }
        Ok(())
    }

    async fn put_definition(
        &self,
        token: &Token,
        service: &Registration,
        kind: &str,
        body: &Json,
    ) -> Result<(), Fault> {
        let (path, scope) = (["agent", kind, "register"], service.scope.as_ref().unwrap_or(&token.scope));
        match self.service_call(Method::PUT, &path, &token.secret, |to| to.query(scope).json(body)).await? {
            Ok(_) => Ok(()),
            Err(refusal) => Err(refusal.registration_fault(&service.name)),
        }
    }

    pub async fn deregister(&self, token: &Token, service: &Registration) -> Result<(), Fault> {
        let path = ["agent", "service", "deregister", &service.id];
        let scope = service.scope.as_ref().unwrap_or(&token.scope);
        match self.service_call(Method::PUT, &path, &token.secret, |to| to.query(scope)).await? {
            Err(refusal) if !refusal.is_unknown_service() => Err(refusal.registration_fault(&service.name)),
            _ => Ok(()),
        }
    }

    /// For an operator. It does nothing if this agent has no such service.
    pub async fn deregister_id(&self, token: &Secret, id: &str) -> Result<(), Fault> {
        let path = ["agent", "service", "deregister", id];
        match self.service_call(Method::PUT, &path, token, |to| to.query(self.scope())).await? {
            Err(refusal) if !refusal.is_unknown_service() => Err(refusal.fault()),
            _ => Ok(()),
        }
    }

    /// For an operator. It does nothing if the entry is gone, as it is when its agent has just deregistered it.
    pub async fn deregister_in_catalog(&self, token: &Secret, node: &str, id: &str) -> Result<(), Fault> {
        let (path, entry) = (["catalog", "deregister"], serde_json::json!({"Node": node, "ServiceID": id}));
        match self.service_call(Method::PUT, &path, token, |to| to.query(self.scope()).json(&entry)).await? {
            Err(refusal) if !refusal.is_unknown_service() => Err(refusal.fault()),
            _ => Ok(()),
        }
    }

    /// The ids of the agent's services that the token may read.
    pub async fn service_ids(&self, token: &Token) -> Result<BTreeSet<String>, Fault> {
        let reply = self
            .service_call(Method::GET, &["agent", "services"], &token.secret, |to| to.query(&token.scope));
        let services: BTreeMap<String, IgnoredAny> =
            reply.await?.map_err(|refusal| refusal.fault())?.json()?;
        Ok(services.into_keys().collect())
    }

    /// The critical checks that the token may read and that have run, by id.
    pub async fn failing_checks(&self, token: &Token) -> Result<BTreeMap<String, FailingCheck>, Fault> {
        let reply = self.service_call(Method::GET, &["agent", "checks"], &token.secret, |to| {
            to.query(&token.scope).query(&[("filter", "Status == critical")])
        });
        let mut checks: BTreeMap<String, FailingCheck> =
            reply.await?.map_err(|refusal| refusal.fault())?.json()?;
        checks.retain(|_, check| !check.output.is_empty());
        Ok(checks)
    }
}
