//! What the daemon counts as it goes. Gauges are read from the live state at each scrape.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use crate::fault::Cause;
use crate::state::Reason;

type ByLabel = Family<[(&'static str, &'static str); 1], Counter>;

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
            Some(cause) => self.login_failures.get_or_create(&[("cause", cause.into_str())]).inc(),
        };
    }

    pub fn rotation(&self, reason: Reason) {
        self.rotations.get_or_create(&[("reason", reason.into_str())]).inc();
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
