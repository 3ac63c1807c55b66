//! Prometheus metrics, on the address that the operator sets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use prometheus_client::encoding::prometheus_text::encode;
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use tokio::net::TcpListener;
use tracing::error;

use super::parts::Daemon;
use crate::consul::Health;
use crate::credential::{Condition, TokenStatus};

type Labels = [(&'static str, String); 4];

/// Ends when the daemon has stopped.
pub async fn serve(daemon: Arc<Daemon>) {
    let Some(address) = daemon.host.options.metrics_address else { return };
    let background = daemon.host.background.clone();
    let listener = tokio::select! {
        listener = listen(address) => listener,
        () = background.stopped() => return,
    };
    let page = async |State(daemon): State<Arc<Daemon>>| {
        let is_state_dir_sound = daemon.state_dir_fault().await.is_none();
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], render(&daemon, is_state_dir_sound))
    };
    let router = axum::Router::new().route("/metrics", get(page)).with_state(daemon);
    let _ = axum::serve(listener, router).with_graceful_shutdown(background.stopped()).await;
}

async fn listen(address: SocketAddr) -> TcpListener {
    let mut failures = 0;
    loop {
        match TcpListener::bind(address).await {
            Ok(listener) => return listener,
            // At the first failure, the daemon before us may only be about to close it.
            Err(error) if failures == 1 => {
                error!("cannot serve metrics on {address}, so free it or change metrics_address: {error}")
            }
            Err(_) => {}
        }
        failures += 1;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

fn render(daemon: &Daemon, is_state_dir_sound: bool) -> String {
    let mut registry = Registry::with_prefix("keeper");
    let consul = &daemon.host.consul;
    daemon.host.counters.register(&mut registry);
    let requests: u64 = consul.watchers().map(|one| one.agent.requests_sent()).sum();
    registry.register("consul_requests", "Requests sent to Consul", ConstCounter::new(requests));

    let tokens = Vec::from_iter(daemon.kept_tokens().iter().map(|token| token.status()));
    let mut gauge =
        |name: &str, help: &str, value: usize| registry.register(name, help, ConstGauge::new(value as i64));
    let logouts = tokens.iter().map(|token| token.pending_logouts).sum();
    gauge("pending_logouts", "Tokens that are yet to be logged out", logouts);
    let deregistrations = tokens.iter().map(|token| token.pending_deregistrations).sum();
    gauge("pending_deregistrations", "Services of stopped tasks that Consul may still hold", deregistrations);
    let connections = consul.watchers().map(|one| one.requests_in_flight()).sum();
    gauge(
        "consul_connections",
        "Requests open at Consul, each a connection unless HTTP/2 is used",
        connections,
    );
    let is_reachable = *consul.local().health().borrow() == Health::Reachable;
    gauge("consul_reachable", "Whether the local Consul agent answers", is_reachable.into());
    gauge(
        "state_dir_ok",
        "Whether state_dir can be written and holds all that it should",
        is_state_dir_sound.into(),
    );
    gauge("unstored_records", "Records that could not be written yet", daemon.unstored_records());
    register_tokens(&mut registry, &tokens);

    let mut page = String::new();
    encode(&mut page, &registry).expect("writing to a string cannot fail");
    page
}

fn register_tokens(registry: &mut Registry, tokens: &[TokenStatus]) {
    let by_state = Family::<[(&str, &str); 1], Gauge>::default();
    let expiry = Family::<Labels, Gauge>::default();
    let jwt_expiry = Family::<Labels, Gauge>::default();
    for token in tokens {
        by_state.get_or_create(&[("state", token.state.into_str())]).inc();
        if matches!(token.state, Condition::Stopping | Condition::Cleanup | Condition::Dormant) {
            continue;
        }
        let owner = token.owner.clone();
        let labels = [
            ("namespace", owner.namespace),
            ("nomad_job", owner.job),
            ("alloc_id", owner.alloc_id),
            ("task", owner.task),
        ];
        if let Some(seconds) = token.expires_in_seconds {
            lower_to(&expiry, &labels, seconds);
        }
        if let Some(seconds) = token.jwt_expires_in_seconds {
            lower_to(&jwt_expiry, &labels, seconds);
        }
    }
    registry.register("tokens", "Kept tokens, by their state", by_state);
    registry.register("token_expires_in_seconds", "The time that a token has left", expiry);
    registry.register("jwt_expires_in_seconds", "How long the relay can still replace a token", jwt_expiry);
}

/// A task can have a token of ours and one of Nomad's. The one that ends first counts.
fn lower_to(family: &Family<Labels, Gauge>, labels: &Labels, seconds: u64) {
    let earlier = family.get(labels).map_or(i64::MAX, |gauge| gauge.get());
    family.get_or_create(labels).set(earlier.min(seconds as i64));
}
