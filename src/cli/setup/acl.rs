//! The auth method, and what goes with it. Rights are only ever added to a method that `setup` made.

use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use reqwest::Method;
use serde_json::{Value as Json, json};

use crate::consul::Agent;
use crate::secret::Secret;

/// The description of all that we make, by which we know it again.
const MARK: &str = "Made by nomad-driver-keeper setup";
const CLIENT_TOKEN_MARK: &str = "For Nomad clients. Made by nomad-driver-keeper setup";

/// The name that `nomad setup consul` gives it too.
pub const TASKS_POLICY: &str = "policy-nomad-tasks";
/// Enough for a `service` template. Keys are the operator's to grant.
pub const TASKS_RULES: &str =
    "node_prefix \"\" { policy = \"read\" }\nservice_prefix \"\" { policy = \"read\" }\n";
const TASKS_ROLE: &str = "nomad-default-tasks";
const CLIENTS_POLICY: &str = "policy-nomad-clients";
/// Nomad reads its Consul agent, registers itself, and from 1.9.1 deregisters services with this token.
const CLIENTS_RULES: &str = "agent_prefix \"\" { policy = \"read\" }\nnode_prefix \"\" { policy = \"read\" }\n\
    service_prefix \"\" { policy = \"write\" }\n";

struct BindingRule {
    kind: &'static str,
    name: &'static str,
    selector: &'static str,
}

const NAMESPACE_ROLE: &str = "nomad-${value.nomad_namespace}-tasks";
const BINDING_RULES: [BindingRule; 3] = [
    BindingRule { kind: "service", name: "${value.nomad_service}", selector: "\"nomad_service\" in value" },
    BindingRule { kind: "role", name: NAMESPACE_ROLE, selector: "\"nomad_service\" not in value" },
    // Consul refuses the whole login if a rule makes a name that no role can have.
    BindingRule {
        kind: "role",
        name: "nomad-${value.nomad_namespace}-${value.nomad_job_id}-${value.nomad_task}",
        selector: "\"nomad_service\" not in value and value.nomad_job_id matches `^[A-Za-z0-9_-]{1,60}$` \
                   and value.nomad_task matches `^[A-Za-z0-9_-]{1,60}$`",
    },
];

/// What is `None` stays as it is, or gets its default in a new method.
pub struct MethodChoice {
    pub name: String,
    pub jwks_url: Option<String>,
    pub jwks_ca: Option<String>,
    pub default_jwks_url: String,
    pub default_jwks_ca: Option<String>,
    pub max_token_ttl: Option<SignedDuration>,
    pub makes_global_tokens: bool,
}

impl MethodChoice {
    fn new_method(&self) -> Json {
        let claims = ["nomad_namespace", "nomad_job_id", "nomad_task", "nomad_service"];
        json!({
            "Name": self.name,
            "Type": "jwt",
            "Description": MARK,
            "TokenLocality": if self.makes_global_tokens { "global" } else { "local" },
            "Config": {
                "JWKSURL": self.default_jwks_url,
                "JWKSCACert": self.default_jwks_ca.as_deref().unwrap_or_default(),
                "JWTSupportedAlgs": ["RS256"],
                "BoundAudiences": ["consul.io"],
                "ClaimMappings": Json::from_iter(claims.map(|claim| (claim, claim))),
            },
        })
    }

    fn apply_to(&self, mut method: Json) -> Json {
        if let Some(url) = &self.jwks_url {
            method["Config"]["JWKSURL"] = json!(url);
        }
        if let Some(ca) = &self.jwks_ca {
            method["Config"]["JWKSCACert"] = json!(ca);
        }
        let present_ttl =
            method["MaxTokenTTL"].as_str().and_then(|text| text.parse().ok()).unwrap_or_default();
        if let Some(ttl) = self.max_token_ttl
            && ttl != present_ttl
        {
            method["MaxTokenTTL"] = json!(format!("{}s", ttl.as_secs()));
        }
        method
    }
}

pub struct Acl<'a> {
    agent: &'a Agent,
    operator: &'a Secret,
    is_dry_run: bool,
    /// What was done, or would be.
    pub steps: Vec<String>,
}

impl<'a> Acl<'a> {
    pub fn new(agent: &'a Agent, operator: &'a Secret, is_dry_run: bool) -> Self {
        Self { agent, operator, is_dry_run, steps: Vec::new() }
    }

    /// Returns the token for Nomad's clients, if we have made one.
    pub async fn set_up(&mut self, choice: &MethodChoice) -> Result<Option<Secret>> {
        let method = self.put_method(choice).await?;
        if method["Description"] != MARK {
            self.steps.push(
                "The method is not of this command's making, so its binding rules are left alone.".into(),
            );
            return Ok(None);
        }
        let rules = self.list("binding-rules").await?;
        for BindingRule { kind, name, selector } in BINDING_RULES {
            let what = format!("the binding rule for {kind} {name}");
            if rules.iter().any(|rule| rule["AuthMethod"] == *choice.name && rule["BindName"] == name) {
                self.steps.push(format!("Found {what}."));
                continue;
            }
            // Only with its rule, so that a second run does not bring back a role that was deleted on purpose.
            if name == NAMESPACE_ROLE {
                self.ensure("policy", "policies", json!({"Name": TASKS_POLICY, "Rules": TASKS_RULES}))
                    .await?;
                self.ensure(
                    "role",
                    "roles",
                    json!({"Name": TASKS_ROLE, "Policies": [{"Name": TASKS_POLICY}]}),
                )
                .await?;
            }
            let rule = json!({
                "AuthMethod": choice.name, "BindType": kind, "BindName": name, "Selector": selector, "Description": MARK,
            });
            self.create(&what, "binding-rule", &rule).await?;
        }
        self.client_token().await
    }

    async fn put_method(&mut self, choice: &MethodChoice) -> Result<Json> {
        let (name, what) = (&*choice.name, format!("auth method {:?}", choice.name));
        if !self.list("auth-methods").await?.iter().any(|method| method["Name"] == name) {
            let method = choice.apply_to(choice.new_method());
            let what = format!("{what}, which trusts the keys at {}", method["Config"]["JWKSURL"]);
            self.create(&what, "auth-method", &method).await?;
            return Ok(method);
        }
        let present = self.read(&["acl", "auth-method", name]).await?;
        ensure!(present["Type"] == "jwt", "{what} is no JWT method: choose another name with --auth-method");
        let method = choice.apply_to(present.clone());
        if method == present {
            self.steps.push(format!("Found {what}."));
        } else {
            self.write(&["acl", "auth-method", name], &method).await.context(what.clone())?;
            self.steps.push(format!("{} {what}.", if self.is_dry_run { "Would update" } else { "Updated" }));
        }
        Ok(method)
    }

    async fn client_token(&mut self) -> Result<Option<Secret>> {
        let what = "the token for Nomad's clients";
        let tokens = self.list("tokens").await?;
        let token = match tokens.iter().find(|token| token["Description"] == CLIENT_TOKEN_MARK) {
            Some(listed) => {
                self.steps.push(format!("Found {what}."));
                self.read(&["acl", "token", listed["AccessorID"].as_str().unwrap_or_default()]).await?
            }
            None => {
                self.ensure("policy", "policies", json!({"Name": CLIENTS_POLICY, "Rules": CLIENTS_RULES}))
                    .await?;
                let token = json!({"Description": CLIENT_TOKEN_MARK, "Policies": [{"Name": CLIENTS_POLICY}]});
                self.create(what, "token", &token).await?
            }
        };
        Ok(token["SecretID"].as_str().map(Secret::new))
    }

    /// Creates a policy or a role, unless there is one of its name.
    async fn ensure(&mut self, kind: &str, plural: &str, mut wanted: Json) -> Result<()> {
        let what = format!("{kind} {}", wanted["Name"]);
        if self.list(plural).await?.iter().any(|present| present["Name"] == wanted["Name"]) {
            self.steps.push(format!("Found {what}."));
        } else {
            wanted["Description"] = json!(MARK);
            self.create(&what, kind, &wanted).await?;
        }
        Ok(())
    }

    async fn create(&mut self, what: &str, kind: &str, body: &Json) -> Result<Json> {
        let created =
            self.write(&["acl", kind], body).await.with_context(|| format!("cannot create {what}"))?;
        self.steps.push(format!("{} {what}.", if self.is_dry_run { "Would create" } else { "Created" }));
        Ok(created)
    }

    async fn write(&self, path: &[&str], body: &Json) -> Result<Json> {
        if self.is_dry_run { Ok(Json::Null) } else { Ok(self.agent.put(path, self.operator, body).await?) }
    }

    async fn read(&self, path: &[&str]) -> Result<Json> {
        let read = self.agent.operate(Method::GET, path, Some(self.operator), self.agent.scope());
        read.await.context("CONSUL_HTTP_TOKEN must have acl:write")
    }

    async fn list(&self, plural: &str) -> Result<Vec<Json>> {
        Ok(self.read(&["acl", plural]).await?.as_array().cloned().unwrap_or_default())
    }
}
