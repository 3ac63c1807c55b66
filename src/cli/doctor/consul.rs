//! Whether Consul can be reached and can do logins.

use std::collections::BTreeSet;

use super::findings::Findings;
use crate::cli::clients::Clients;
use crate::consul::{Login, UNSIGNED_JWT};
use crate::fault::Cause;
use crate::secret::Secret;
use crate::state::Owner;

#[derive(Clone, Copy, PartialEq)]
pub enum Datacenter {
    Unknown,
    DoesLogins,
    LacksReplication,
}

/// `methods` are those that keeper would log in to.
pub async fn check(findings: &mut Findings, clients: &Clients, methods: BTreeSet<&str>) -> Datacenter {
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
        let jwt = Secret::new(UNSIGNED_JWT);
        let owner = Owner::default();
        let login = Login::new(&jwt, Some(auth_method), &owner);
        // Away from a node we know neither its plugin's method for sure, nor its `primary`.
        let is_guess =
            |cause| clients.plugin.is_err() && matches!(cause, Cause::AuthMethod | Cause::Replication);
        match consul.login(login).await.map_err(|error| error.fault) {
            Err(fault) if is_guess(fault.cause) => findings.skip("auth method", fault),
            Err(fault) if fault.cause != Cause::Jwt => findings.fail("auth method", fault),
            _ => findings.ok("auth method", format!("{auth_method:?} exists, and fetches its keys")),
        }
    }
    datacenter
}
