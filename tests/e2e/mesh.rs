//! Connect sidecars on this driver, where the Nomad client has no Consul token.

use futures_util::stream::{self, StreamExt};

use crate::support::*;

/// The gRPC status with which Consul's xDS port ends a stream for this proxy, if it does.
fn xds_refusal(proxy_id: &str, token: &str) -> Option<String> {
    let field = |number: u8, bytes: &[u8]| [&[number << 3 | 2, bytes.len() as u8], bytes].concat();
    let request =
        [field(2, &field(1, proxy_id.as_bytes())), field(4, b"type.googleapis.com/envoy.api.v2.Cluster")]
            .concat();
    let frame = [&[0], &(request.len() as u32).to_be_bytes()[..], &request].concat();
    let url = "http://127.0.0.1:8502/envoy.service.discovery.v2.AggregatedDiscoveryService/StreamAggregatedResources";
    // Consul judges the token only while the stream is open.
    let body = stream::iter([std::io::Result::Ok(frame)]).chain(stream::pending());
    let client =
        reqwest::Client::builder().no_proxy().tls_certs_only([]).http2_prior_knowledge().build().unwrap();
    let call = client.post(url).header("content-type", "application/grpc").header("x-consul-token", token);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let mut reply = call.body(reqwest::Body::wrap_stream(body)).timeout(PATIENCE).send().await.unwrap();
        let refusal = reply.headers().get("grpc-message").map(|message| message.to_str().unwrap().to_owned());
        assert!(
            refusal.is_some() || reply.chunk().await.unwrap().is_some(),
            "neither a refusal nor a configuration"
        );
        refusal
    })
}

/// A job of one service, named like the job, whose sidecar is Consul's built-in proxy.
fn meshed(name: &str, task: Task, route: &str, identity: &str) -> String {
    let network = "network { mode = \"bridge\" }";
    let service = format!(
        r#"service {{
          name = {name:?}
          port = "8080"
          identity {{
            aud = ["consul.io"]
            ttl = "1h"
          }}
          connect {{
            sidecar_service {{}}
            sidecar_task {{
              driver = "keeper"
              {identity}
              config {{
                command = "/bin/sh"
                args = ["-c", "echo up; exec /run/bin/consul connect proxy -http-addr unix:///run/api/sock -service {name} {route} >&2"]
              }}
            }}
          }}
        }}"#
    );
    job(name, &[group("g", &format!("{network}\n{service}"), &[task])])
}

e2e!(a_sidecar_gets_its_own_token_and_carries_traffic, v1_11_3);
fn a_sidecar_gets_its_own_token_and_carries_traffic(setup: Setup) {
    // One allocation reaches another at the node's address, so that cannot be a loopback one.
    shell("ip link add node type bridge && ip address add 192.0.2.1/24 dev node && ip link set node up");
    shell("mkdir /run/bin /run/api && cp $CONSUL_BIN /run/bin/consul");
    let cluster = setup
        .file("nomad.d/consul-token.hcl", "")
        .file("nomad.d/network.hcl", "client { network_interface = \"node\" }")
        .file("nomad.env", &format!("PATH=/run/bin:{}", std::env::var("PATH").unwrap()))
        .file(
            "consul.d/socket.hcl",
            "addresses { http = \"127.0.0.1 unix:///run/api/sock\" }\nunix_sockets { mode = \"0777\" }",
        )
        .plugin("unveil_paths = [\"rx:/run/bin\", \"rw:/run/api\"]")
        .start_with_consul_client();
    let consul = &cluster.consul;
    consul.let_anonymous_read();
    cluster.stop("nomad", "INT");
    cluster.start("nomad");
    consul.bind("nomad-workloads", "${value.nomad_job_id}", "value.nomad_task matches \"^connect-proxy-\"");
    consul.must(
        "POST",
        "connect/intentions",
        json!({"SourceName": "web", "DestinationName": "api", "Action": "allow"}),
    );

    let identity = format!("identity {{\n{IDENTITY}\n}}");
    let run = |hcl: String| cluster.allocs(&cluster.submit(&hcl), 1).remove(0);
    let server = || {
        Task::script("t", "echo hello > local/index.html; exec busybox httpd -f -p 127.0.0.1:8080 -h local")
            .anonymous()
    };
    let api = run(meshed(
        "api",
        server(),
        "-service-addr 127.0.0.1:8080 -listen :$NOMAD_PORT_connect_proxy_api",
        &identity,
    ));
    let web =
        run(meshed("web", Task::listener("t").consul("connect = true"), "-upstream api:9090", &identity));
    let bare = run(meshed("bare", server(), "", ""));

    for starts in [1, 2, 3] {
        for (alloc, name) in [(&api, "api"), (&web, "web")] {
            let proxy = format!("connect-proxy-{name}");
            match starts {
                2 => _ = alloc.revoke(&proxy),
                3 => alloc.restart(&proxy),
                _ => {}
            }
            assert_eq!(alloc.await_lines(&proxy, starts).len(), starts);
            watch(|| alloc.log(&proxy, "stderr"), |log| log.matches("ready to serve").count() == starts);
            let token = alloc.token(&proxy);
            let bootstrap: Json =
                serde_json::from_str(&alloc.read(&format!("{proxy}/secrets/envoy_bootstrap.json"))).unwrap();
            assert_eq!(
                bootstrap["dynamic_resources"]["ads_config"]["grpc_services"]["initial_metadata"][0]["value"],
                token
            );
            assert_eq!(alloc.read(&format!("{proxy}/secrets/si_token")), token);
            let id = string(&bootstrap["node"]["id"]);
            until_eq(|| consul.instances(&format!("{name}-sidecar-proxy")), 1);
            assert_eq!(xds_refusal(&id, &token), None);
            assert_says(&xds_refusal(&id, "").unwrap(), "permission denied");
        }
        until_eq(|| web.sh("t", "curl -sm 5 127.0.0.1:9090"), "hello".into());
    }
    assert_eq!(web.read("t/secrets/si_token"), web.token("t"));
    // Nomad made the last bootstrap file with no token, and not with ours of the run before.
    assert!(!api.read("connect-proxy-api/secrets/.envoy_bootstrap.cmd").contains("-token "));
    assert_says(&bare.failure("connect-proxy-bare"), "would start with an empty x-consul-token");
    assert_eq!(bare.lines("connect-proxy-bare"), [""; 0]);
}
