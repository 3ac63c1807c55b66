//! Asking the Consul agent about a task's services. Nomad does not know of them, so nobody else would
//! report a failing check, or notice that the agent has lost a service.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use super::host::Host;
use crate::delivery::Delivery;
use crate::state::{Owner, ServiceEntry, ServicePhase, Token};

const INTERVAL: Duration = Duration::from_secs(5);

pub async fn watch_services(host: &Host, owner: &Owner, delivery: &Delivery) -> Infallible {
    let mut reported = BTreeSet::new();
    loop {
        let own_turn = async {
            tokio::time::sleep(INTERVAL).await;
            host.service_reads.turn().await;
        };
        let is_own_turn = tokio::select! {
            () = own_turn => true,
            () = host.service_lost.notified() => false,
        };
        let Some(issued) = delivery.credential.live_token() else { continue };
        let mut services = delivery.services.state().entries;
        services.retain(|entry| {
            entry.registration.is_from_job()
                && entry.phase == ServicePhase::Wanted
                && entry.registered_with == Some(issued.serial)
        });
        if services.is_empty() {
            continue;
        }
        let has_lost_some = Box::pin(restore_lost(host, delivery, &issued.token, &services)).await;
        if has_lost_some && is_own_turn {
            host.service_lost.notify_waiters();
        }
        Box::pin(report_failing_checks(host, owner, &issued.token, &services, &mut reported)).await;
    }
}

async fn restore_lost(host: &Host, delivery: &Delivery, token: &Token, services: &[ServiceEntry]) -> bool {
    let Ok(present) = host.consul.local().agent.service_ids(token).await else { return false };
    let mut has_lost_some = false;
    for entry in services.iter().filter(|entry| !present.contains(&entry.registration.id)) {
        delivery.services.register_again(&delivery.credential, &entry.registration.id);
        has_lost_some = true;
    }
    has_lost_some
}

async fn report_failing_checks(
    host: &Host,
    owner: &Owner,
    token: &Token,
    services: &[ServiceEntry],
    reported: &mut BTreeSet<String>,
) {
    if services.iter().all(|entry| entry.registration.body["Checks"][0].is_null()) {
        return;
    }
    let Ok(mut failing) = host.consul.local().agent.failing_checks(token).await else { return };
    // The ids of our checks begin with their service's. Others, such as that of `consul maint`, do not.
    failing.retain(|id, check| {
        id.starts_with(&check.service_id)
            && services.iter().any(|entry| entry.registration.id == check.service_id)
    });
    for (_, check) in failing.iter().filter(|(id, _)| !reported.contains(*id)) {
        // Its output stays in Consul: it quotes the task's reply, which could hold a secret.
        let message = format!(
            "Check {:?} of service {:?} is critical; Consul has its output",
            check.name, check.service_name
        );
        host.events.emit(&owner.alloc_id, &owner.task, message);
    }
    *reported = failing.into_keys().collect();
}
