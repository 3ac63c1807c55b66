//! An endpoint from its task's start, through changes of token, to its stop.

use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use super::fixtures::*;
use crate::support::*;

e2e!(an_address_that_is_taken_or_not_loopback_fails_the_start);
fn an_address_that_is_taken_or_not_loopback_fails_the_start(setup: Setup) {
    let cluster = setup.start();
    let _listener = TcpListener::bind("127.0.0.1:8700").unwrap();
    let _other_job = run_idle(&cluster, "other", &at_port(8701));
    let cases =
        [("0.0.0.0:8702", "loopback"), ("127.0.0.1:8700", "is taken"), ("127.0.0.1:8701", "is taken")];
    for (n, (address, reason)) in cases.into_iter().enumerate() {
        let alloc = cluster.run(&format!("j{n}"), &[idle("t", &format!("endpoint = {address:?}"))]);
        let failure = alloc.failure("t");
        assert_says(&failure, address);
        assert_says(&failure, reason);
        assert_eq!(alloc.lines("t"), [""; 0]);
    }
    cluster.stop_job("other");
    cluster.await_clean();
}

e2e!(the_operator_can_forbid_endpoints);
fn the_operator_can_forbid_endpoints(setup: Setup) {
    let cluster = setup.plugin("allow_endpoint = false").start();
    let own = cluster.run("own", &[idle("t", SOCKET)]);
    let served = Task::listener("t").driver("raw_exec").served("");
    let companion = cluster.run("served", &[Task::companion(&["t"]).consul(&at_port(8700)), served]);
    assert_says(&own.failure("t"), "allow_endpoint");
    assert_says(&companion.failure("keeper"), "allow_endpoint");
    cluster.await_clean();
}

e2e!(a_request_waits_for_the_token_that_replaces_a_dead_one);
fn a_request_waits_for_the_token_that_replaces_a_dead_one(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    let alloc = run_idle(&cluster, "t", SOCKET);
    let endpoint = Endpoint::of(&alloc, "t");

    let gate = Arc::new(Mutex::new(()));
    let closed = gate.lock().unwrap();
    let gate_of_proxy = gate.clone();
    proxy.handle(move |request| {
        if request.is("login") {
            drop(gate_of_proxy.lock());
        }
        request.forward()
    });
    cluster.consul.revoke(&alloc.live_token("t"));
    let mut write = endpoint.send("PUT", "/v1/kv/t/written", "Content-Length: 2\r\n");
    std::io::Write::write_all(&mut write, b"42").unwrap();
    until(|| proxy.seen("login").len() > 1);
    let read = endpoint.send("GET", "/v1/kv/t/greeting?raw", "");
    drop(closed);

    for (stream, expected) in [(write, "true"), (read, "hello")] {
        let (status, body) = read_reply(stream);
        assert_eq!(status, 200, "{body}");
        assert_says(&body, expected);
    }
    assert_eq!(cluster.consul.get("kv/t/written?raw"), 42);
}

e2e!(a_compressed_refusal_is_repeated_like_a_plain_one);
fn a_compressed_refusal_is_repeated_like_a_plain_one(setup: Setup) {
    let cluster = setup.start();
    let alloc = run_idle(&cluster, "t", SOCKET);
    let endpoint = Endpoint::of(&alloc, "t");

    // Consul looks at this query's token again when it wakes. Go's clients all ask for gzip.
    let index = || endpoint.caller().get("health/service/late").index().to_owned();
    let target = format!("/v1/health/service/late?wait=10m&index={}", index());
    let parked = ["", "Accept-Encoding: gzip\r\n"].map(|headers| endpoint.send("GET", &target, headers));
    // When this has been answered, the queries before it are on their way too.
    index();
    revoke(&alloc, "t");
    cluster.consul.must("PUT", "agent/service/register", json!({"Name": "late"}));

    assert_eq!(parked.map(|stream| read_reply(stream).0), [200, 200]);
}

e2e!(a_service_that_the_task_registers_follows_its_token);
fn a_service_that_the_task_registers_follows_its_token(setup: Setup) {
    let cluster = setup.start();
    let alloc = run_idle(&cluster, "t", &format!("{SOCKET}\nlogout_delay = \"0s\""));
    let endpoint = Endpoint::of(&alloc, "t");
    // The agent copies a check's status to the catalog with the token that registered the check.
    let report = |verb: &str, status: &str| {
        let answer = endpoint.caller().send("PUT", &format!("agent/check/{verb}/service:t"), Json::Null);
        assert_eq!(answer.status, 200, "{answer:?}");
        until_eq(|| cluster.consul.health("t"), vec![status.to_owned()]);
    };
    let service = json!({"Name": "t", "Check": {"TTL": "1h"}});
    assert_eq!(endpoint.caller().send("PUT", "agent/service/register", service).status, 200);
    report("pass", "passing");
    let created = || cluster.consul.get("catalog/service/t")[0]["CreateIndex"].clone();
    let first_created = created();

    revoke(&alloc, "t");
    report("warn", "warning");
    cluster.kill_daemon();
    let old = alloc.live_token("t");
    assert_says(&cluster.keeper(&["rotate", &alloc.id]).1, "replaced");
    until(|| cluster.consul.token(&old).is_none());
    report("pass", "passing");
    assert_eq!(created(), first_created);
}

e2e!(a_stopped_task_has_no_endpoint_and_no_token);
fn a_stopped_task_has_no_endpoint_and_no_token(setup: Setup) {
    let cluster = setup.start();
    // It calls Consul on its way out, as a program does that gives up a lock.
    let farewell = wget("$CONSUL_HTTP_TOKEN", "kv/t/greeting?raw");
    let script = format!("bye() {{ {farewell}; exit; }}; trap bye INT; echo start; sleep 999 & wait");
    grant_keys(&cluster, "port", "t");
    let on_port = cluster.run("port", &[Task::script("t", &script).consul(&at_port(8700))]);
    on_port.await_lines("t", 1);
    let on_socket = run_idle(&cluster, "socket", SOCKET);
    let endpoint = Endpoint::of(&on_socket, "socket");
    let parked = endpoint.park("socket/greeting", 1).remove(0);
    assert_eq!(cluster.consul.our_tokens().len(), 2);

    cluster.stop_job("port");
    cluster.stop_job("socket");
    assert_eq!(on_port.await_lines("t", 2), ["start", "\"hello\""]);
    cluster.await_clean();
    until(|| TcpStream::connect("127.0.0.1:8700").is_err());
    until(|| UnixStream::connect(endpoint.path()).is_err());
    assert_ne!(read_reply(parked).0, 200);
}
