//! The driver's health and attributes. Neither an outage of Consul nor a kernel without a sandbox
//! makes it unhealthy, since some tasks need neither.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};

use super::driver::Replies;
use super::wire::driver::FingerprintResponse;
use super::wire::driver::fingerprint_response::HealthState;
use super::wire::structs::{Attribute, attribute::Value};
use super::{DRIVER, Plugin};
use crate::consul::Health;
use crate::sandbox::{Cgroup, Isolation};
use crate::word::word;

/// An agent's presence, for as long as it listens.
struct Listener(Arc<Plugin>);

impl Drop for Listener {
    fn drop(&mut self) {
        if self.0.agents.fetch_sub(1, Relaxed) == 1 {
            self.0.events.set_heard(false);
        }
    }
}

/// Sends one at once, then each change, and never ends.
pub fn stream(plugin: Arc<Plugin>) -> Replies<FingerprintResponse> {
    plugin.agents.fetch_add(1, Relaxed);
    let changes = stream::unfold((Listener(plugin), None), async |(listener, sent)| {
        // So that the attribute for Consul is not absent for a moment after each upgrade.
        let node = listener.0.node.borrow().clone();
        if let Ok(mut health) = node.map(|node| node.consul().local().health()) {
            let _ = tokio::time::timeout(
                Duration::from_millis(200),
                health.wait_for(|health| *health != Health::Unknown),
            )
            .await;
        }
        loop {
            let present = fingerprint(&listener.0);
            if sent.as_ref() != Some(&present) {
                return Some((Ok(present.clone()), (listener, Some(present))));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    });
    changes.boxed()
}

fn fingerprint(plugin: &Plugin) -> FingerprintResponse {
    let mut attributes = vec![("version", Value::StringVal(plugin.version.into()))];
    let (health, health_description) = match &*plugin.node.borrow() {
        Err(reason) => (HealthState::Unhealthy, reason.clone()),
        Ok(node) => {
            let (isolation, consul) =
                (Isolation::of(&node.options), node.consul().local().health().borrow().clone());
            let no_sandbox = isolation.check().err().map(|error| error.to_string());
            let enforced = Some(isolation.enforced().join(",")).filter(|list| !list.is_empty());
            attributes.extend([
                (
                    "sandbox",
                    Value::StringVal(if no_sandbox.is_some() {
                        "unavailable".into()
                    } else {
                        word(isolation)
                    }),
                ),
                ("sandbox.enforced", Value::StringVal(enforced.unwrap_or_else(|| "nothing".into()))),
                ("cgroups", Value::StringVal(Cgroup::version().unwrap_or("none").into())),
                ("consul.reachable", Value::BoolVal(consul == Health::Reachable)),
            ]);
            let no_consul = if let Health::Unreachable(fault) = consul { Some(fault.message) } else { None };
            let remarks =
                [no_sandbox, no_consul, plugin.upgrade_refused.borrow().clone()].into_iter().flatten();
            (
                HealthState::Healthy,
                remarks.fold("Healthy".to_owned(), |text, remark| format!("{text}; {remark}")),
            )
        }
    };
    let attributes = attributes
        .into_iter()
        .map(|(name, value)| (format!("driver.{DRIVER}.{name}"), Attribute { value: Some(value) }));
    FingerprintResponse { attributes: attributes.collect(), health: health.into(), health_description }
}
