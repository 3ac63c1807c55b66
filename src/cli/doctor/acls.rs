//! Consul's auth methods and binding rules, as far as the operator's token may read them.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::consul::Datacenter;
use super::findings::Findings;
use crate::cli::clients::Clients;
use crate::fault::{Cause, Fault};

#[derive(Default)]
pub struct Acls {
    pub methods: BTreeMap<String, AuthMethod>,
    pub rules: Vec<BindingRule>,
    pub roles: BTreeSet<String>,
    pub policies: BTreeSet<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct AuthMethod {
    #[serde(rename = "MaxTokenTTL")]
    max_token_ttl: Option<String>,
    pub config: MethodConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct MethodConfig {
    pub bound_audiences: Option<Vec<String>>,
    /// From a claim to the name that rules know it by.
    pub claim_mappings: Option<BTreeMap<String, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct BindingRule {
    pub auth_method: String,
    pub bind_type: String,
    pub bind_name: String,
    #[serde(default)]
    pub selector: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Named {
    name: String,
}

impl Acls {
    /// `None` if they cannot be read, and a finding then says so.
    pub async fn ask(findings: &mut Findings, clients: &Clients, datacenter: Datacenter) -> Option<Self> {
        let reason = match datacenter {
            Datacenter::Unknown => "Consul gave no answer".into(),
            Datacenter::LacksReplication => "this datacenter can have none".into(),
            Datacenter::DoesLogins => match Self::read(clients).await {
                Ok(acls) => return Some(acls),
                Err(fault) if fault.cause == Cause::Replication => "this datacenter can have none".into(),
                Err(fault) => format!("CONSUL_HTTP_TOKEN needs acl:read: {fault}"),
            },
        };
        findings.skip(
            "auth methods",
            format!("audiences, binding rules and MaxTokenTTL are not checked, as {reason}"),
        );
        None
    }

    async fn read(clients: &Clients) -> Result<Self, Fault> {
        let names = async |kind| {
            let listed: Vec<Named> = clients.read(&["acl", kind]).await?;
            Ok::<BTreeSet<_>, Fault>(listed.into_iter().map(|one| one.name).collect())
        };
        let mut methods = BTreeMap::new();
        for name in names("auth-methods").await? {
            methods.insert(name.clone(), clients.read(&["acl", "auth-method", &name]).await?);
        }
        Ok(Self {
            methods,
            rules: clients.read(&["acl", "binding-rules"]).await?,
            roles: names("roles").await?,
            policies: names("policies").await?,
        })
    }

    pub fn makes_expiring_tokens(&self, method: &str) -> bool {
        self.methods
            .get(method)
            .is_some_and(|method| !matches!(method.max_token_ttl.as_deref(), None | Some("" | "0s")))
    }
}
