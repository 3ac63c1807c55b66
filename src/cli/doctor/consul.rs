//! Whether Consul can be reached and can do logins.

use std::collections::BTreeSet;

use super::findings::Findings;
use crate::cli::clients::Clients;
use crate::consul::Login;
use crate::fault::Cause;
use crate::secret::Secret;
use crate::state::Owner;

#[derive(Clone, Copy, PartialEq)]
pub enum Datacenter {
    Unknown,
    DoesLogins,
    LacksReplication,
}

/// In `methods`, `None` stands for the plugin's own.
pub async fn check(
    findings: &mut Findings,
    clients: &Clients,
    methods: BTreeSet<Option<&str>>,
) -> Datacenter {
    let consul = &clients.consul;
    let agent = &consul.local().agent;
    if findings.require("consul", agent.leader().await).is_none() {
        return Datacenter::Unknown;
    }
    let protection = if agent.address.uses_tls() { "over TLS" } else { "without TLS" };
    findings.ok("consul", format!("it answers at {}, {protection}, and has a leader", agent.address.text));
    let Some(replication) = findings.require("acls", agent.replication().await) else {
        return Datacenter::Unknown;
    };
    findings.ok("acls", "they are on");
    let datacenter = if !replication.enabled {
        findings.ok("replication", "this is the primary");
        Datacenter::DoesLogins
    } else if replication.replication_type == "policies" {
        Datacenter::LacksReplication
    } else {
        findings.ok("replication", "tokens are replicated");
        Datacenter::DoesLogins
    };

    for auth_method in methods {
        // Consul looks for the method before it looks at the JWT, so this needs no token and makes none.
        let jwt = Secret::new("not-a-jwt");
        let owner = Owner::default();
        let login = Login::new(&jwt, auth_method, &owner);
        // Away from a node we cannot know which method its plugin uses.
        let is_guess = auth_method.is_none() && clients.plugin.is_err();
        match consul.login(login).await.map_err(|error| error.fault) {
            Err(fault) if is_guess && fault.cause == Cause::AuthMethod => findings.skip("auth method", fault),
            Err(fault) if fault.cause != Cause::Jwt => findings.fail("auth method", fault),
            _ => findings
                .ok("auth method", format!("{:?} exists", auth_method.unwrap_or(consul.auth_method()))),
        }
    }
    datacenter
}
