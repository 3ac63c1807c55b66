//! The driver's health and attributes. Neither an outage of Consul nor a kernel without a sandbox
//! makes it unhealthy, since some tasks need neither.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, Stream};
use tokio::time::{sleep, timeout};

use super::parts::Daemon;
use crate::DRIVER;
use crate::consul::Health;
use crate::sandbox::{Cgroup, Isolation};
use crate::wire::driver::FingerprintResponse;
use crate::wire::driver::fingerprint_response::HealthState;
use crate::wire::structs::{Attribute, attribute::Value};

/// Without this wait, `consul.reachable` would be false for a moment after each upgrade.
const FIRST_PROBE_TIMEOUT: Duration = Duration::from_millis(200);

/// Sends one at once, and then each change.
pub fn stream(daemon: Arc<Daemon>) -> impl Stream<Item = FingerprintResponse> {
    stream::unfold((daemon, None), async |(daemon, sent)| {
        let mut health = daemon.host.consul.local().health();
        let _ = timeout(FIRST_PROBE_TIMEOUT, health.wait_for(|health| *health != Health::Unknown)).await;
        loop {
            let present = fingerprint(&daemon);
            if sent.as_ref() != Some(&present) {
                return Some((present.clone(), (daemon, Some(present))));
            }
            sleep(Duration::from_secs(1)).await;
        }
    })
}

fn fingerprint(daemon: &Daemon) -> FingerprintResponse {
    let isolation = Isolation::of(&daemon.host.options);
    let consul = daemon.host.consul.local().health().borrow().clone();
    let mut remarks = vec!["Healthy".to_owned()];
    let sandbox = match isolation.check() {
        Ok(()) => isolation.into_str(),
        Err(error) => {
            remarks.push(error.to_string());
            "unavailable"
        }
    };
    if let Health::Unreachable(fault) = &consul {
        remarks.push(fault.to_string());
    }
    remarks.extend(daemon.upgrade_refused.lock().clone());

    let text = |text: &str| Value::StringVal(text.into());
    let enforced = isolation.enforced().join(",");
    let attributes = [
        ("version", text(daemon.version)),
        ("sandbox", text(sandbox)),
        ("sandbox.enforced", text(if enforced.is_empty() { "nothing" } else { &enforced })),
        ("cgroups", text(Cgroup::version().unwrap_or("none"))),
        ("relay", Value::BoolVal(daemon.host.options.relay)),
        ("consul.reachable", Value::BoolVal(consul == Health::Reachable)),
    ];
    let attributes =
        attributes.map(|(name, value)| (format!("driver.{DRIVER}.{name}"), Attribute { value: Some(value) }));
    FingerprintResponse {
        attributes: attributes.into(),
        health: HealthState::Healthy.into(),
        health_description: remarks.join("; "),
    }
}
