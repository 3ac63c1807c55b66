//! Services that have outlived their allocation. One stays in the catalog if the token that registered it died
//! before it was deregistered.

use std::collections::HashSet;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use crate::cli::catalog::{self, Entry, Hosts};
use crate::cli::output::{plain, print, print_table, short};
use crate::consul::Agent;
use crate::fault::Fault;
use crate::nomad::Nomad;
use crate::secret::Secret;

#[derive(Default, Serialize)]
pub struct Outcome {
    services: Vec<Orphan>,
    /// How many were spared because Nomad does not list their allocations, which may be another cluster's.
    services_of_unknown_allocations: usize,
    /// Why the catalog was not checked, if it was not.
    services_unchecked: Option<String>,
}

#[derive(Serialize)]
struct Orphan {
    #[serde(flatten)]
    entry: Entry,
    deleted: bool,
}

/// An allocation that has changed since `recently` may still be draining, and is spared.
pub async fn find(agent: &Agent, operator: &Secret, nomad: &Nomad, recently: Timestamp) -> Result<Outcome> {
    // The catalog is read first, so Nomad, asked afterwards, knows the allocation of each entry.
    let entries = match catalog::read(agent, Some(operator)).await {
        Ok(entries) => entries,
        Err(error) => {
            return Ok(Outcome { services_unchecked: Some(format!("{error:#}")), ..Outcome::default() });
        }
    };
    let (allocations, nodes) = (nomad.allocations("*").await?, nomad.nodes().await?);
    let listed = HashSet::<&str>::from_iter(allocations.iter().map(|alloc| &*alloc.id));
    let over = allocations.iter().filter(|alloc| alloc.is_over() && !alloc.has_changed_since(recently));
    let over = HashSet::<&str>::from_iter(over.map(|alloc| &*alloc.id));
    let (our_hosts, hides_nothing) = (Hosts::of(&nodes), nomad.hides_nothing().await);

    let mut outcome = Outcome::default();
    for entry in entries {
        let is_listed = listed.contains(&*entry.alloc_id);
        let is_forgotten = !is_listed && hides_nothing && our_hosts.have(&entry);
        if is_forgotten || over.contains(&*entry.alloc_id) {
            outcome.services.push(Orphan { entry, deleted: false });
        } else if !is_listed {
            outcome.services_of_unknown_allocations += 1;
        }
    }
    Ok(outcome)
}

impl Outcome {
    /// Returns a message for each service that is still there.
    pub async fn delete(&mut self, agent: &Agent, operator: &Secret) -> Vec<String> {
        let mut errors = Vec::new();
        for Orphan { entry, deleted } in &mut self.services {
            match deregister(agent, operator, entry).await {
                Ok(()) => *deleted = true,
                Err(fault) => errors.push(format!("cannot deregister {}: {fault}", entry.id)),
            }
        }
        errors
    }

    pub fn show(&self, has_deleted: bool) {
        if !self.services.is_empty() {
            print("");
            let row = |Orphan { entry, .. }: &Orphan| {
                [entry.id.clone(), entry.node.clone(), short(&entry.alloc_id)]
            };
            print_table(["SERVICE", "CONSUL NODE", "ALLOC"], self.services.iter().map(row));
            if has_deleted {
                print(format!(
                    "\nRemoved {} of {} from the catalog. If one comes back, its Consul agent still has it: run this on \
                     that node.",
                    self.services.iter().filter(|service| service.deleted).count(),
                    self.services.len()
                ));
            } else {
                print("\nTheir allocations are over. Add --yes to remove them.");
            }
        }
        if self.services_of_unknown_allocations > 0 {
            print(format!(
                "Spared {} services whose allocations Nomad does not list. It takes a management token to remove those, \
                 and only on the hosts of this Nomad's ready nodes.",
                self.services_of_unknown_allocations
            ));
        }
        if let Some(reason) = &self.services_unchecked {
            print(plain(&format!("Services were not checked: {reason}")));
        }
    }
}

async fn deregister(agent: &Agent, operator: &Secret, entry: &Entry) -> Result<(), Fault> {
    // An agent that still has the service would put it back. The id names one allocation, so no other is hit.
    agent.deregister_id(operator, &entry.id).await?;
    agent.deregister_in_catalog(operator, &entry.node, &entry.id).await
}
