//! Whether Consul can be reached and can do logins.

use std::collections::BTreeSet;

use super::findings::Findings;
use crate::cli::clients::Clients;
use crate::consul::{Login, Owner, Urgency};
use crate::fault::Cause;
use crate::secret::Secret;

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
    let (consul, agent) = (&clients.consul, &clients.consul.local().agent);
    if findings.require("consul", agent.leader().await).is_none() {
        return Datacenter::Unknown;
    }
    let protection = if agent.address.uses_tls() { "over TLS" } else { "without TLS" };
    findings.ok("consul", format!("it answers at {}, {protection}, and has a leader", agent.address.text));
    let Some(replication) = findings.require("acls", agent.replication().await) else {
        return Datacenter::Unknown;
    };
    findings.ok("acls", "they are on");
    let datacenter = match (replication.enabled, &*replication.replication_type) {
        (true, "policies") => Datacenter::LacksReplication,
        _ => Datacenter::DoesLogins,
    };
    if datacenter == Datacenter::DoesLogins {
        findings.ok(
            "replication",
            if replication.enabled { "tokens are replicated" } else { "this is the primary" },
        );
    }

    for auth_method in methods {
        // Consul looks for the method before it looks at the JWT, so this needs no token and makes none.
        let (jwt, owner) = (Secret::new("not-a-jwt"), Owner::default());
        let probe = consul.login(Login { jwt: &jwt, auth_method, owner: &owner, urgency: Urgency::First });
        match probe.await.err().filter(|fault| fault.cause != Cause::Jwt) {
            None => findings
                .ok("auth method", format!("{:?} exists", auth_method.unwrap_or(consul.auth_method()))),
            // Away from a node we cannot know which method its plugin uses.
            Some(fault)
                if auth_method.is_none() && clients.plugin.is_err() && fault.cause == Cause::AuthMethod =>
            {
                findings.skip("auth method", fault);
            }
            Some(fault) => findings.fail("auth method", fault),
        }
    }
    datacenter
}
