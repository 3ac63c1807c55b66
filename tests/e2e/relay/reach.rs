//! The relay's ways to Consul, and Nomad's way to the relay.

use std::process::Command;
use std::time::{Duration, Instant};

use super::fixtures::xds::Bootstrap;
use super::fixtures::*;
use crate::support::*;

/// A job with a service, a template and a sidecar runs through the deletion of its tokens, and cleans up.
/// Its tokens are at `home`.
fn serves_a_meshed_job(cluster: &Cluster, home: &Consul, name: &str) {
    let alloc = cluster.launch(&meshed(name));
    let bootstrap = Bootstrap::of(&alloc, name);
    assert_eq!(bootstrap.ask(&bootstrap.token), Ok(()));
    until_eq(|| alloc.read("t/local/peers"), "1".into());
    assert_eq!(home.our_tokens().len(), 2);

    home.delete_login_tokens();
    until_eq(|| home.our_tokens().len(), 2);
    cluster.consul.set_greeting(name);
    alloc.await_greeting(name);
    until_eq(|| bootstrap.ask(&bootstrap.token), Ok(()));
    alloc.assert_never_restarted("t");
    cluster.stop_job(name);
    until_eq(|| home.login_tokens(), vec![]);
    cluster.await_no_trace();
}

e2e_spread!(a_secondary_without_replication_names_the_fix_or_uses_the_primary, v1_9_7, v1_7_7, v1_11_3);
fn a_secondary_without_replication_names_the_fix_or_uses_the_primary(setup: Setup) {
    let cluster = setup.relay("").with_docker().start_as_secondary(false);
    let refused = cluster.allocs(&cluster.submit(&meshed("refused")), 1).remove(0);
    assert_says(&refused.failure("t"), "enable_token_replication");
    cluster.stop_job("refused");

    let primary = cluster.consul_at("127.0.0.2");
    cluster.script("trust", &["consul-primary", "global", r#"{"TokenLocality": "global"}"#]);
    primary.make_tasks_role();
    primary.bind_tasks_role("global");
    watch(|| cluster.consul.get("acl/roles"), |roles| items(roles).any(|role| role["Name"] == "tasks"));
    cluster.consul.set_greeting("hello");
    let options = "consul {\nprimary {\naddress = \"127.0.0.2\"\nauth_method = \"global\"\n}\n}";
    cluster.setup().relay(options).client_token(&primary.make_client_token());
    cluster.restart_agent("INT");
    serves_a_meshed_job(&cluster, &primary, "api");
}

e2e_spread!(consul_is_reached_by_mutual_tls_and_by_socket, v1_11_3, v1_7_7, v1_9_7);
fn consul_is_reached_by_mutual_tls_and_by_socket(setup: Setup) {
    // With an HTTPS port, Consul 1.8 has TLS on its gRPC port too.
    let options = |address: &str, tls: &str| format!("consul {{\naddress = {address:?}\n{tls}\n}}");
    let cluster = setup
        .with_tls()
        .file("consul.d/socket.hcl", "addresses { http = \"127.0.0.1 unix:///run/consul.sock\" }")
        .relay(&options("127.0.0.1:8501", tls::CLIENT_OPTIONS))
        .start_relayed();
    serves_a_meshed_job(&cluster, &cluster.consul, "tls");

    cluster.setup().relay(&options("unix:///run/consul.sock", "grpc_ca_file = \"/run/tls/ca.pem\""));
    cluster.restart_agent("INT");
    assert_says(&string(&cluster.status()["consul"]["address"]), "/run/consul.sock");
    serves_a_meshed_job(&cluster, &cluster.consul, "socket");
}

/// Nomad repeats a failed fingerprint only after 15 s, when it has long registered its node.
#[track_caller]
fn assert_first_fingerprint_found_consul(cluster: &Cluster, earlier_log: &str) {
    let log =
        watch(|| cluster.log().split_off(earlier_log.len()), |log| log.contains("detected fingerprints"));
    let line = log.lines().find(|line| line.contains("detected fingerprints")).unwrap();
    assert_says(line, "consul");
    until_eq(|| cluster.attribute("relay"), "true".into());
}

e2e_spread!(the_relay_is_there_before_nomads_first_fingerprint, v1_11_3, v1_7_7, v1_9_7);
fn the_relay_is_there_before_nomads_first_fingerprint(setup: Setup) {
    let cluster = setup.relay("").start();
    assert_first_fingerprint_found_consul(&cluster, "");

    // This leaves sockets on which nothing listens.
    cluster.cut_power();
    let earlier_log = cluster.log();
    cluster.start("nomad");
    assert_first_fingerprint_found_consul(&cluster, &earlier_log);
}

e2e!(only_the_agents_description_of_itself_has_a_timeout, v1_9_7);
fn only_the_agents_description_of_itself_has_a_timeout(setup: Setup) {
    let cluster = setup.relay("").start();
    let root = Caller::relayed(&cluster.consul.root_token);
    kill("STOP", cluster.pid("consul"));
    std::thread::scope(|scope| {
        let patient = scope.spawn(|| root.get("catalog/nodes"));
        let began = Instant::now();
        let answer = root.get("agent/self");
        println!("agent/self gave {} after {:?}", answer.status, began.elapsed());
        assert!(answer.status >= 500 && began.elapsed() >= Duration::from_secs(5), "{answer:?}");

        // Without that timeout, the agent's start would hang. So may its orderly stop, with or without the relay.
        cluster.restart_agent("KILL");
        assert!(!patient.is_finished());
        kill("CONT", cluster.pid("consul"));
        assert_eq!(patient.join().unwrap().status, 200);
    });
}

e2e!(an_address_that_leads_back_to_the_relay_is_refused, v1_11_3);
fn an_address_that_leads_back_to_the_relay_is_refused(setup: Setup) {
    let cluster = setup.empty();
    cluster.start("consul");
    for (option, socket) in [("address", "http.sock"), ("grpc_address", "grpc.sock")] {
        let earlier_log = cluster.log();
        cluster.setup().relay(&format!("consul {{ {option} = \"unix:///run/c/keeper/relay/{socket}\" }}"));
        let start =
            Command::new(project("scripts/cluster")).args(["start", "/run/c", "nomad"]).output().unwrap();
        assert!(!start.status.success(), "the agent started with a loop in {option}");
        assert_says(&cluster.log()[earlier_log.len()..], "leads back to the relay");
    }

    // No option shows this loop.
    tls::listen(8600, |mut outer| async move {
        let mut inner = tokio::net::UnixStream::connect(HTTP_SOCKET).await?;
        tokio::io::copy_bidirectional(&mut outer, &mut inner).await
    });
    cluster.setup().relay("consul { address = \"127.0.0.1:8600\" }");
    cluster.start("nomad");
    let answer = Caller::relayed("").get("status/leader");
    assert_eq!(answer.status, 508, "{answer:?}");
}
