//! What the plugin counts as it goes. Gauges are read from the live state at each scrape.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;
use serde::Serialize;

use crate::fault::Cause;
use crate::word::word;

type ByLabel = Family<[(&'static str, String); 1], Counter>;

#[derive(Default)]
pub struct Counters {
    logins: Counter,
    login_failures: ByLabel,
    rotations: ByLabel,
}

impl Counters {
    pub fn login(&self, failure: Option<Cause>) {
        match failure {
            None => self.logins.inc(),
            Some(cause) => self.login_failures.get_or_create(&[("cause", word(cause))]).inc(),
        };
    }

    pub fn rotation(&self, reason: impl Serialize) {
        self.rotations.get_or_create(&[("reason", word(reason))]).inc();
    }

    pub fn register(&self, registry: &mut Registry) {
        registry.register("logins", "Logins that gave a token", self.logins.clone());
        registry.register("login_failures", "Logins that failed, by cause", self.login_failures.clone());
        registry.register(
            "rotations",
            "New tokens that a task was told of, by reason",
            self.rotations.clone(),
        );
    }
}
