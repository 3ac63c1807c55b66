//! The ways to Consul: other datacenters, TLS, a socket, and releases that cannot be run here.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::support::*;

/// A task starts, gets a new token and leaves nothing behind.
fn serves_a_task(cluster: &Cluster, name: &str) {
    let alloc = cluster.run(name, &[Task::signalled("t")]);
    alloc.await_lines("t", 1);
    let token = alloc.revoke("t");
    assert_eq!(alloc.await_lines("t", 2)[1], format!("hup env= file={token}"));
    cluster.stop_job(name);
    cluster.await_clean();
}

/// The task hears that the primary is away only if its token depends on it, and keeps the token.
fn outlives_the_primary(cluster: &Cluster, is_told: bool) {
    let alloc = cluster.run("outlives", &[Task::signalled("t")]);
    alloc.await_lines("t", 1);
    let before = alloc.stamp("t");
    cluster.stop("consul-primary", "KILL");
    if is_told {
        alloc.await_event("t", "degraded");
    }
    alloc.await_renewals("t", 1);
    cluster.start("consul-primary");
    if is_told {
        alloc.await_event("t", "recovered");
    }
    assert_eq!((alloc.stamp("t"), alloc.notices("t"), alloc.events("t").is_empty()), (before, 0, !is_told));
    cluster.stop_job("outlives");
}

e2e!(a_secondary_without_replication_names_the_fix_or_uses_the_primary);
fn a_secondary_without_replication_names_the_fix_or_uses_the_primary(setup: Setup) {
    let mut cluster = setup.start_as_secondary(false);
    let failure = cluster.run("refused", &[Task::listener("t")]).failure("t");
    for fix in ["enable_token_replication", "`primary` option", "\"dc1\""] {
        assert_says(&failure, fix);
    }

    cluster.script("trust", &["consul-primary", "global", r#"{"TokenLocality": "global"}"#]);
    cluster.setup().plugin("consul {\nprimary {\naddress = \"127.0.0.2\"\nauth_method = \"global\"\n}\n}");
    cluster.stop("nomad", "INT");
    cluster.start("nomad");
    let local = cluster.consul.clone();
    cluster.consul = cluster.consul_at("127.0.0.2");
    let alloc = cluster.run("works", &[Task::signalled("t")]);
    assert_eq!(local.owner(&alloc.next_token("t", "")), "t");
    cluster.stop_job("works");
    serves_a_task(&cluster, "global");
    outlives_the_primary(&cluster, true);
    cluster.await_clean();
}

e2e!(a_secondary_with_replication_needs_no_primary);
fn a_secondary_with_replication_needs_no_primary(setup: Setup) {
    let cluster = setup.start_as_secondary(true);
    cluster.auth_method("nomad-workloads", json!({}));
    serves_a_task(&cluster, "local");
    outlives_the_primary(&cluster, false);
    cluster.await_clean();
}

e2e!(consul_is_reached_by_mutual_tls_by_socket_and_by_variables);
fn consul_is_reached_by_mutual_tls_by_socket_and_by_variables(setup: Setup) {
    let cluster = setup
        .with_tls()
        .file("consul.d/socket.hcl", "addresses { http = \"127.0.0.1 unix:///run/consul.sock\" }")
        .start();
    let ca = "address = \"127.0.0.1:8501\"\nca_file = \"/run/tls/ca.pem\"\ntls_server_name = \"consul.test\"";
    let variables = "CONSUL_HTTP_ADDR=https://127.0.0.1:8501\nCONSUL_CAPATH=/run/tls/authorities\n\
        CONSUL_CLIENT_CERT=/run/tls/cert.pem\nCONSUL_CLIENT_KEY=/run/tls/key.pem\nCONSUL_TLS_SERVER_NAME=consul.test\n\
        HTTPS_PROXY=http://127.0.0.1:9\nALL_PROXY=http://127.0.0.1:9";
    let restart = |options: &str, variables| {
        cluster.stop("nomad", "INT");
        cluster.setup().plugin(&format!("consul {{\n{options}\n}}")).file("nomad.env", variables);
        cluster.start("nomad");
    };
    restart(ca, "");
    assert_says(
        &cluster.run("anonymous", &[Task::listener("t")]).failure("t"),
        "cannot reach Consul at 127.0.0.1:8501",
    );
    restart(&format!("{ca}\ncert_file = \"/run/tls/cert.pem\"\nkey_file = \"/run/tls/key.pem\""), "");
    serves_a_task(&cluster, "tls");
    restart("address = \"unix:///run/consul.sock\"", "");
    serves_a_task(&cluster, "socket");
    restart("", variables);
    assert_eq!(cluster.status()["consul"]["address"], "https://127.0.0.1:8501");
    serves_a_task(&cluster, "variables");
}

e2e!(newer_releases_and_enterprise_are_understood);
fn newer_releases_and_enterprise_are_understood(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("namespace = \"methods\"\npartition = \"east\"").start();
    let wordings = [
        (403, "token does not exist: ACL not found"),
        (403, "rpc error making call: token has expired: ACL not found"),
        (403, "token not found in namespace web: ACL not found"),
        (404, "Supplied token does not exist"),
    ];
    for (round, (status, wording)) in wordings.into_iter().enumerate() {
        proxy.handle(move |request| {
            let path = request.path.replace("ns=", "x=").replace("partition=", "y=");
            match (Request { path, ..request.clone() }).forward() {
                Reply { status: 403, .. } if request.is("login") => {
                    Reply::new(403, "ACL not found: auth method \"x\" not found")
                }
                Reply { status: 403, .. } => Reply::new(status, wording),
                reply if request.is("login") => reply.edit(|token| {
                    token["Namespace"] = json!("web");
                    token["Partition"] = json!("east");
                }),
                reply => reply,
            }
        });
        serves_a_task(&cluster, &format!("round{round}"));
    }
    for (call, query) in [("login", "?ns=methods&partition=east"), ("logout", "?ns=web&partition=east")] {
        let calls = proxy.seen(call);
        assert!(calls.len() >= 4 && calls.iter().all(|request| request.is(query)), "{calls:?}");
    }
    let alloc = cluster.run("nameless", &[Task::listener("t").consul("auth_method = \"x\"")]);
    assert_says(&alloc.failure("t"), "create it, or correct auth_method");
}

e2e!(limits_lag_and_a_wrong_clock_do_no_harm);
fn limits_lag_and_a_wrong_clock_do_no_harm(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    let logins = AtomicUsize::new(0);
    let first_read = OnceLock::new();
    proxy.handle(move |request| {
        if request.is("login") {
            return match logins.fetch_add(1, Relaxed) {
                0 => Reply::new(429, "rate limit exceeded, try again later or against a different server"),
                1 => Reply::new(
                    503,
                    "rate limit exceeded for operation that can only be performed by the leader",
                ),
                // Consul's clock is ten minutes behind, so by ours this token has long expired.
                _ => request.forward().edit(|token| {
                    let made = jiff::Timestamp::now() - Duration::from_secs(600);
                    token["CreateTime"] = json!(made);
                    token["ExpirationTime"] = json!(made + Duration::from_secs(300));
                }),
            };
        }
        let is_lagging =
            request.is("token/self") && first_read.get_or_init(Instant::now).elapsed().as_secs() < 3;
        if is_lagging { Reply::new(403, "ACL not found") } else { request.forward() }
    });
    let alloc = cluster.run("patient", &[Task::signalled("t")]);
    alloc.await_lines("t", 1);
    assert!((200..=300).contains(&cluster.status()["tokens"][0]["expires_in_seconds"].as_u64().unwrap()));

    proxy.handle(|_| Reply::new(429, "Your IP is issuing too many concurrent connections"));
    alloc.await_event("t", "Consul is limiting requests");
    proxy.handle(Request::forward);
    alloc.await_event("t", "recovered");
    assert_eq!((proxy.seen("login").len(), alloc.notices("t"), cluster.consul.our_tokens().len()), (3, 0, 1));

    proxy.handle(|_| Reply { header: "Location: /elsewhere".into(), ..Reply::new(307, "") });
    assert_says(
        &cluster.run("led-astray", &[Task::listener("t")]).failure("t"),
        "a redirect, which keeper never follows",
    );
    assert!(proxy.seen("elsewhere").is_empty());
}
