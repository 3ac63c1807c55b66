//! Connect sidecars in Docker, where the Nomad client has only the placeholder for a token.

use std::time::Instant;

use super::fixtures::xds::Bootstrap;
use super::fixtures::*;
use crate::support::*;

/// Consul 1.8 writes a bootstrap file for xDS version 2, so the proxy brings a template for version 3.
fn bootstrap_template() -> String {
    let socket = json!({"endpoint": {"address": {"pipe": {"path": "{{ .AgentSocket }}"}}}});
    let consul = json!({
        "envoy_grpc": {"cluster_name": "agent"},
        "initial_metadata": [{"key": "x-consul-token", "value": "{{ .Token }}"}],
    });
    let bootstrap = json!({
        "node": {"cluster": "{{ .ProxyCluster }}", "id": "{{ .ProxyID }}"},
        "static_resources": {"clusters": [{
            "name": "agent",
            "connect_timeout": "5s",
            "http2_protocol_options": {},
            "load_assignment": {"cluster_name": "agent", "endpoints": [{"lb_endpoints": [socket]}]},
        }]},
        "dynamic_resources": {
            "cds_config": {"ads": {}, "resource_api_version": "V3"},
            "ads_config": {"api_type": "GRPC", "transport_api_version": "V3", "grpc_services": consul},
        },
    });
    serde_json::to_string_pretty(&bootstrap).unwrap()
}

e2e_spread!(consul_accepts_a_sidecars_stream_before_and_after_a_revocation, v1_7_7, v1_9_7, v1_11_3);
fn consul_accepts_a_sidecars_stream_before_and_after_a_revocation(setup: Setup) {
    let cluster = setup.relay("").start_with_placeholder();
    let alloc = cluster.launch(&meshed("api"));
    let bootstrap = Bootstrap::of(&alloc, "api");
    assert_eq!(cluster.consul.login_meta(&bootstrap.token)["task"], "service:api");
    assert_eq!(bootstrap.ask(&bootstrap.token), Ok(()));
    for no_token in ["", PLACEHOLDER] {
        assert_says(&bootstrap.ask(no_token).unwrap_err(), "permission denied");
    }

    cluster.consul.revoke(&bootstrap.token);
    assert_says(&bootstrap.ask_consul(&bootstrap.token).unwrap_err(), "ACL not found");
    // Envoy, too, opens another stream after a refusal.
    until_eq(|| bootstrap.ask(&bootstrap.token), Ok(()));
    alloc.assert_never_restarted("connect-proxy-api");

    // Nomad makes the bootstrap file anew, with the dead token.
    alloc.restart("connect-proxy-api");
    let bootstrap = Bootstrap::of(&alloc, "api");
    assert_eq!(bootstrap.ask(&bootstrap.token), Ok(()));
    cluster.stop_job("api");
    cluster.await_no_trace();
}

e2e_spread!(envoy_reconnects_with_the_live_token_and_is_not_restarted, v1_11_3, v1_7_7, v1_9_7);
fn envoy_reconnects_with_the_live_token_and_is_not_restarted(setup: Setup) {
    let cluster = setup
        .relay("consul { grpc_address = \"127.0.0.1:8602\" }")
        .file("nomad.d/envoy.hcl", "client {\nmeta { \"connect.sidecar_image\" = \"envoy:keeper\" }\n}")
        .start_with_placeholder();
    cluster.script("image", &[&peer(&["envoy"])]);
    let server = xds::Server::start(8602, cluster.consul.clone());
    let proxy = format!("proxy {{\nconfig {{ envoy_bootstrap_json_tpl = {:?} }}\n}}", bootstrap_template());
    let service = format!("name = \"api\"\nport = \"8080\"\nconnect {{\nsidecar_service {{\n{proxy}\n}}\n}}");
    let more = format!("network {{ mode = \"bridge\" }}\nservice {{\n{service}\n}}");
    let alloc = cluster.launch(&job("api", &[group("g", &more, &[idle()])]));
    let mut tokens = vec![Bootstrap::of(&alloc, "api").token];
    until_eq(|| server.served(), tokens.clone());
    let envoys = || processes(|line| line.starts_with("/bin/envoy "));
    let envoy = watch(envoys, |pids| pids.len() == 1);

    for _ in 0..2 {
        let began = Instant::now();
        cluster.consul.revoke(tokens.last().unwrap());
        tokens.push(alloc.live_token("service:api"));
        until_eq(|| server.served(), tokens.clone());
        println!("from the revocation to Envoy's acknowledgement: {:?}", began.elapsed());
    }
    cluster.switch_release();
    tokens.push(alloc.live_token("service:api"));
    until_eq(|| server.served(), tokens.clone());
    assert_eq!(envoys(), envoy);
    alloc.assert_never_restarted("connect-proxy-api");
    cluster.stop_job("api");
    cluster.await_no_trace();
}

e2e_spread!(a_connect_job_is_placed_where_grpc_is_tls_only, v1_9_7, v1_7_7, v1_11_3);
fn a_connect_job_is_placed_where_grpc_is_tls_only(setup: Setup) {
    // Real Consul stays plain, behind a stand-in that describes itself as a later release does.
    let setup = setup.with_tls().file("consul.d/tls.hcl", "");
    Proxy::start().handle(|request| {
        let mut reply = request.forward();
        reply.header += "\r\nX-Consul-LastContact: 0\r\nX-Consul-KnownLeader: true";
        if !request.is("agent/self") {
            return reply;
        }
        reply.edit(|agent| {
            agent["Config"]["Version"] = json!("1.16.0");
            agent["DebugConfig"]["GRPCPort"] = json!(-1);
            agent["DebugConfig"]["GRPCTLSPort"] = json!(8603);
        })
    });
    tls::terminate(8601, "http/1.1", 8600);
    tls::terminate(8603, "h2", 8502);
    let addresses = "address = \"127.0.0.1:8601\"\ngrpc_address = \"127.0.0.1:8603\"";
    let cluster =
        setup.relay(&format!("consul {{\n{addresses}\n{}\n}}", tls::CLIENT_OPTIONS)).start_with_placeholder();

    let attributes = cluster.node()["Attributes"].clone();
    assert_eq!([&attributes["consul.version"], &attributes["consul.grpc"]], ["1.16.0", "8603"]);
    let alloc = cluster.launch(&meshed("api"));
    let bootstrap = Bootstrap::of(&alloc, "api");
    assert_eq!(bootstrap.ask(&bootstrap.token), Ok(()));
}
