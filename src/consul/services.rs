//! Services and their checks on the local agent.
//!
//! The agent remembers the token that registered a service and uses it for every later write to the
//! catalog. So a service is registered again with each new token, and deregistered while it lives.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use reqwest::Method;
use serde::{Deserialize, Serialize};

use super::{Agent, Token};
use crate::fault::{Cause, Fault};

/// In the shape that Consul's API takes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// Empty until the check has run once.
    pub output: String,
}

impl Agent {
    pub async fn register(&self, token: &Token, services: &[Service]) -> Result<(), Fault> {
        let register = async |service: &Service| {
            let reply =
                self.call(Method::PUT, &["agent", "service", "register"], Some(&token.secret), |to| {
                    to.query(&token.scope).query(&[("replace-existing-checks", "true")]).json(service)
                });
            reply.await?.map(drop).map_err(|refusal| refusal.registration_fault(&service.name))
        };
        worst(join_all(services.iter().map(register)).await)
    }

    pub async fn deregister(&self, token: &Token, services: &[Service]) -> Result<(), Fault> {
        let deregister = async |service: &Service| {
            let path = ["agent", "service", "deregister", &service.id];
            match self.call(Method::PUT, &path, Some(&token.secret), |to| to.query(&token.scope)).await? {
                Err(refusal) if !refusal.is_unknown_service() => {
                    Err(refusal.registration_fault(&service.name))
                }
                _ => Ok(()),
            }
        };
        worst(join_all(services.iter().map(deregister)).await)
    }

    /// The critical checks of `services`, by id.
    pub async fn failing_checks(
        &self,
        token: &Token,
        services: &[Service],
    ) -> Result<BTreeMap<String, FailingCheck>, Fault> {
        let reply = self.call(Method::GET, &["agent", "checks"], Some(&token.secret), |to| {
            to.query(&token.scope).query(&[("filter", "Status == critical")])
        });
        let mut checks: BTreeMap<String, FailingCheck> =
            reply.await?.map_err(|refusal| refusal.fault())?.json()?;
        let is_ours =
            |id: &String| services.iter().flat_map(|service| &service.checks).any(|check| check.id == *id);
        checks.retain(|id, check| is_ours(id) && !check.output.is_empty());
        Ok(checks)
    }
}

/// Every service has been tried. A fault that may pass wins, since it calls for another attempt soon.
fn worst(results: Vec<Result<(), Fault>>) -> Result<(), Fault> {
    let faults: Vec<Fault> = results.into_iter().filter_map(Result::err).collect();
    match faults.iter().find(|fault| fault.is_transient()) {
        Some(passing) => Err(passing.clone()),
        None if faults.is_empty() => Ok(()),
        None => {
            Err(Cause::Denied.because(faults.iter().map(Fault::to_string).collect::<Vec<_>>().join("; ")))
        }
    }
}
