//! Prometheus metrics, on the address that the operator sets.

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

use crate::consul::Health;
use crate::task::{Node, TokenState, TokenStatus};
use crate::word::word;

pub async fn serve(node: &Arc<Node>) {
    let Some(address) = node.options.metrics_address else { return };
    let listener = loop {
        match TcpListener::bind(address).await {
            Ok(listener) => break listener,
            Err(error) => {
                error!("cannot serve metrics on {address}, so free it or change metrics_address: {error}")
            }
        }
        tokio::time::sleep(Duration::from_secs(30)).await;
    };
    let page =
        async |State(node): State<Arc<Node>>| ([(CONTENT_TYPE, "text/plain; version=0.0.4")], render(&node));
    let _ = axum::serve(listener, axum::Router::new().route("/metrics", get(page)).with_state(node.clone()))
        .await;
}

fn render(node: &Node) -> String {
    let mut registry = Registry::with_prefix("keeper");
    node.shared().counters.register(&mut registry);
    let tokens = node.status().tokens;
    let watchers = || node.consul().watchers();
    let total = |part: fn(&TokenStatus) -> usize| tokens.iter().map(part).sum::<usize>();
    for (name, help, value) in [
        ("pending_logouts", "Tokens that are yet to be logged out", total(|token| token.pending_logouts)),
        (
            "pending_deregistrations",
            "Services of stopped tasks that Consul may still hold",
            total(|token| token.pending_deregistrations),
        ),
        (
            "consul_connections",
            "Requests open at Consul, each a connection unless HTTP/2 is used",
            watchers().map(|one| one.requests_in_flight()).sum(),
        ),
        (
            "consul_reachable",
            "Whether the local Consul agent answers",
            (*node.consul().local().health().borrow() == Health::Reachable).into(),
        ),
    ] {
        registry.register(name, help, ConstGauge::new(value as i64));
    }
    registry.register(
        "consul_requests",
        "Requests sent to Consul",
        ConstCounter::new(watchers().map(|one| one.agent.requests_sent()).sum::<u64>()),
    );

    let by_state = Family::<[(&str, String); 1], Gauge>::default();
    let expiry = Family::<[(&str, String); 4], Gauge>::default();
    for TokenStatus { owner, state, expires_in_seconds, .. } in &tokens {
        by_state.get_or_create(&[("state", word(state))]).inc();
        if let Some(seconds) =
            expires_in_seconds.filter(|_| !matches!(state, TokenState::Stopping | TokenState::Cleanup))
        {
            let labels = [
                ("namespace", &owner.namespace),
                ("nomad_job", &owner.job),
                ("alloc_id", &owner.alloc_id),
                ("task", &owner.task),
            ];
            expiry.get_or_create(&labels.map(|(name, value)| (name, value.clone()))).set(seconds as i64);
        }
    }
    registry.register("tokens", "Tasks with a kept token, by its state", by_state);
    registry.register("token_expires_in_seconds", "The time that a task's token has left", expiry);

    let mut page = String::new();
    encode(&mut page, &registry).expect("writing to a string cannot fail");
    page
}
