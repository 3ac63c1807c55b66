//! A request gets the same reply through the relay as at Consul's own port.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use reqwest::blocking::RequestBuilder;

use super::fixtures::*;
use crate::support::*;

/// The two ways to Consul, with tokens that may do the same.
struct Pair {
    direct: Caller,
    relayed: Caller,
}

impl Pair {
    fn of(token: &str) -> Self {
        Self { direct: Caller::direct(token), relayed: Caller::relayed(token) }
    }

    /// Sends the request both ways, the relay's first. Both must be answered with `status`, and alike.
    #[track_caller]
    fn agree(&self, status: u16, request: impl Fn(&Caller) -> RequestBuilder) -> Answer {
        let [relayed, direct] =
            [&self.relayed, &self.direct].map(|caller| comparable(Answer::to(request(caller))));
        assert_eq!(relayed, direct);
        assert_eq!(relayed.status, status, "{relayed:?}");
        relayed
    }

    #[track_caller]
    fn agree_on(&self, status: u16, method: &str, path: &str, body: &[u8]) -> Answer {
        self.agree(status, |caller| caller.request(method, path).body(body.to_vec()))
    }
}

/// Without the values that change with the time of a request, and the header that is only for the next hop.
fn comparable(mut answer: Answer) -> Answer {
    answer.headers.remove("connection");
    for name in ["date", "age"] {
        if let Some(values) = answer.headers.get_mut(name) {
            values.fill(String::new());
        }
    }
    answer
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

e2e_spread!(replies_are_the_same_as_consuls_own, v1_11_3, v1_7_7, v1_9_7);
fn replies_are_the_same_as_consuls_own(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let alloc = cluster.launch(&job("j", &[group("g", "", &[watcher("j")])]));
    until_eq(|| cluster.consul.instances("j"), 1);
    let alias = alloc.token("t");
    cluster.consul.revoke(&alias);
    let task = Pair { direct: Caller::direct(&alloc.live_token("t")), relayed: Caller::relayed(&alias) };
    let root = Pair::of(&cluster.consul.root_token);
    for pair in [&task, &root] {
        keys(pair);
        transactions(pair);
        sessions(pair);
        blocking_reads(pair, &cluster);
        cached_and_compressed_reads(pair);
        errors(pair);
    }
    refusals(&task);
    an_alias_is_found_wherever_consul_takes_a_token(&alias);
    the_log_streams(&root, &cluster);
    no_caller_sees_a_tokens_death(&task.relayed, &alloc);
    a_snapshot_passes_both_ways(&root, &cluster);
}

fn keys(pair: &Pair) {
    let every_byte = Vec::from_iter(0..=255);
    for (key, value) in [("empty", vec![]), ("a%20b%2Fc%3F%C3%A9", every_byte), ("large", noise(512 * 1024))]
    {
        let path = format!("kv/app/corpus/{key}");
        // Only the relay writes it, so that it is the relay's bytes that are read.
        assert_eq!(Answer::to(pair.relayed.request("PUT", &path).body(value.clone())).text().trim(), "true");
        assert!(pair.agree_on(200, "GET", &format!("{path}?raw"), b"").body == value, "{key}");
        pair.agree_on(200, "GET", &path, b"");
        pair.agree_on(200, "PUT", &format!("{path}?flags=7"), &value);
    }
    for query in
        ["recurse", "keys&separator=/", "recurse&pretty", "recurse&stale", "recurse&consistent&dc=dc1"]
    {
        pair.agree_on(200, "GET", &format!("kv/app/corpus/?{query}"), b"");
    }
    assert_eq!(pair.agree_on(200, "PUT", "kv/app/corpus/large?cas=1", b"x").text().trim(), "false");
    let chunked = || reqwest::blocking::Body::new(std::io::Cursor::new(noise(100_000)));
    assert_eq!(Answer::to(pair.relayed.request("PUT", "kv/app/corpus/chunked").body(chunked())).status, 200);
    assert!(pair.agree_on(200, "GET", "kv/app/corpus/chunked?raw", b"").body == noise(100_000));
    pair.agree_on(200, "DELETE", "kv/app/corpus/?recurse", b"");
    pair.agree_on(404, "GET", "kv/app/corpus/large", b"");
}

fn transactions(pair: &Pair) {
    let set = json!([{"KV": {"Verb": "set", "Key": "app/txn", "Value": "AP8="}}]);
    pair.relayed.send("PUT", "txn", set).json();
    assert_eq!(pair.direct.get("kv/app/txn?raw").body, [0, 255]);
    for (status, verb) in [(200, "get"), (409, "check-not-exists")] {
        let operations = json!([{"KV": {"Verb": verb, "Key": "app/txn"}}]);
        pair.agree(status, |caller| caller.request("PUT", "txn").json(&operations));
    }
}

fn sessions(pair: &Pair) {
    let id = string(
        &pair.relayed.send("PUT", "session/create", json!({"TTL": "1h", "LockDelay": "0s"})).json()["ID"],
    );
    assert_says(&pair.agree_on(200, "GET", &format!("session/info/{id}"), b"").text(), &id);
    assert_eq!(
        pair.agree_on(200, "PUT", &format!("kv/app/lock-{id}?acquire={id}"), b"").text().trim(),
        "true"
    );
    pair.agree_on(200, "PUT", &format!("session/renew/{id}"), b"");
    pair.agree_on(200, "PUT", &format!("session/destroy/{id}"), b"");
    pair.agree_on(404, "PUT", &format!("session/renew/{id}"), b"");
}

fn blocking_reads(pair: &Pair, cluster: &Cluster) {
    let path = format!("kv/app/greeting?index={}", pair.direct.get("kv/app/greeting").index());
    let began = Instant::now();
    pair.agree_on(200, "GET", &format!("{path}&wait=1s"), b"");
    assert!(began.elapsed() >= Duration::from_secs(2), "a query did not block");

    let greeting = fastrand::u64(..).to_string();
    std::thread::scope(|scope| {
        let parked = [&pair.relayed, &pair.direct]
            .map(|caller| scope.spawn(|| comparable(caller.get(&format!("{path}&raw")))));
        // A later query has run out, so these two have been waiting.
        pair.relayed.get(&format!("{path}&wait=500ms"));
        cluster.consul.set_greeting(&greeting);
        let [relayed, direct] = parked.map(|query| query.join().unwrap());
        assert_eq!(relayed, direct);
        assert_says(&relayed.text(), &greeting);
    });
}

fn cached_and_compressed_reads(pair: &Pair) {
    pair.direct.get("catalog/service/j?cached");
    let cached = pair.agree(200, |caller| {
        caller.request("GET", "catalog/service/j?cached").header("Cache-Control", "max-age=3600")
    });
    assert_eq!(cached.headers["x-cache"], ["HIT"]);

    pair.agree_on(200, "PUT", "kv/app/text", "text ".repeat(10_000).as_bytes());
    let packed =
        pair.agree(200, |caller| caller.request("GET", "kv/app/text").header("Accept-Encoding", "gzip"));
    assert_eq!(packed.headers["content-encoding"], ["gzip"]);
}

fn errors(pair: &Pair) {
    pair.agree_on(404, "GET", "no/such/path", b"");
    pair.agree_on(405, "POST", "catalog/nodes", b"");
    pair.agree_on(405, "HEAD", "catalog/nodes", b"");
    pair.agree_on(200, "OPTIONS", "catalog/nodes", b"");
    pair.agree_on(301, "GET", "kv/app//greeting", b"");
    pair.agree_on(400, "GET", "kv/app/greeting?index=x", b"");
    pair.agree_on(400, "GET", "kv/app/greeting?ns=web", b"");
    pair.agree_on(400, "PUT", "txn", b"{");
    pair.agree_on(400, "PUT", "agent/service/register", b"{");
    pair.agree_on(400, "PUT", "agent/service/register", b"{}");
    pair.agree_on(413, "PUT", "kv/app/huge", &noise(512 * 1024 + 1));
    pair.agree_on(500, "GET", "catalog/nodes?dc=nowhere", b"");
    pair.agree_on(500, "PUT", "agent/check/pass/unknown", b"");
}

fn refusals(task: &Pair) {
    assert_says(&task.agree_on(403, "PUT", "kv/elsewhere", b"").text(), "Permission denied");
    let unknown = Pair::of("00000000-1111-2222-3333-444444444444");
    assert_says(&unknown.agree_on(403, "GET", "kv/app/greeting", b"").text(), "ACL not found");
    unknown.agree_on(403, "POST", "acl/logout", b"");
    let anonymous = Pair::of("");
    anonymous.agree_on(403, "GET", "agent/self", b"");
    anonymous.agree_on(200, "GET", "status/leader", b"");
    anonymous.agree_on(400, "POST", "acl/login", b"{");
    anonymous.agree_on(500, "POST", "acl/login", br#"{"AuthMethod": "nomad-workloads", "BearerToken": "x"}"#);
    let placeholder = Pair { direct: Caller::direct(""), relayed: Caller::relayed(PLACEHOLDER) };
    placeholder.agree_on(200, "GET", "catalog/services", b"");
}

fn an_alias_is_found_wherever_consul_takes_a_token(alias: &str) {
    let caller = Caller::relayed("");
    assert_eq!(caller.get(&format!("kv/app/greeting?token={alias}")).status, 200);
    assert_eq!(Answer::to(caller.request("GET", "kv/app/greeting").bearer_auth(alias)).status, 200);
}

fn the_log_streams(root: &Pair, cluster: &Cluster) {
    let replies = [&root.relayed, &root.direct]
        .map(|caller| caller.request("GET", "agent/monitor?loglevel=debug").send().unwrap());
    cluster.consul.get("catalog/service/a-mark-in-the-log");
    let [relayed, direct] = replies.map(|reply| {
        let mut lines = BufReader::new(reply).lines().map(Result::unwrap);
        let line = lines.find(|line| line.contains("a-mark-in-the-log")).unwrap();
        // Consul stamps the time for each listener.
        line.split_once(' ').unwrap().1.to_owned()
    });
    assert_eq!(relayed, direct);
}

fn no_caller_sees_a_tokens_death(relayed: &Caller, alloc: &Alloc) {
    for round in 0..3 {
        let value = noise(200_000 + round);
        let accessor = string(&alloc.status("t")["accessor"]);
        alloc.cluster.consul.delete_token(&accessor);
        let answer = Answer::to(relayed.request("PUT", "kv/app/repeated").body(value.clone()));
        assert_eq!(answer.status, 200, "{answer:?}");
        assert!(relayed.get("kv/app/repeated?raw").body == value);
    }
}

fn a_snapshot_passes_both_ways(root: &Pair, cluster: &Cluster) {
    for number in 0..6 {
        root.agree_on(200, "PUT", &format!("kv/ballast/{number}"), &noise(500_000 + number));
    }
    let snapshot = root.relayed.get("snapshot");
    assert!(snapshot.headers.keys().eq(root.direct.get("snapshot").headers.keys()), "{snapshot:?}");
    assert!(snapshot.body.len() > 2 << 20, "it is too large for the relay to buffer");
    cluster.consul.must("DELETE", "kv/ballast?recurse", Json::Null);
    // Consul checks the sums in it.
    let restored = Answer::to(root.relayed.request("PUT", "snapshot").body(snapshot.body));
    assert_eq!(restored.status, 200, "{restored:?}");
    assert!(root.relayed.get("kv/ballast/5?raw").body == noise(500_005));
}

e2e!(a_blocking_query_ends_with_its_caller_and_not_with_an_upgrade, v1_7_7);
fn a_blocking_query_ends_with_its_caller_and_not_with_an_upgrade(setup: Setup) {
    let cluster = setup.relay("").start();
    let token = &cluster.consul.root_token;
    cluster.consul.set_greeting("hello");
    let path = format!(
        "kv/app/greeting?raw&wait=10m&index={}",
        Caller::direct(token).get("kv/app/greeting").index()
    );
    let park = || {
        let mut stream = UnixStream::connect(HTTP_SOCKET).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let headers = format!("Host: consul\r\nConnection: close\r\nX-Consul-Token: {token}");
        write!(stream, "GET /v1/{path} HTTP/1.1\r\n{headers}\r\n\r\n").unwrap();
        stream
    };
    let park_many = || {
        let streams = Vec::from_iter((0..40).map(|_| park()));
        watch(|| cluster.relay_connections(), |count| *count >= 40);
        streams
    };
    drop(park_many());
    watch(|| cluster.relay_connections(), |count| *count < 10);

    let streams = park_many();
    let old_daemon = cluster.daemon_pid();
    cluster.switch_release();
    cluster.consul.set_greeting("again");
    for stream in streams {
        let reply = std::io::read_to_string(stream).unwrap();
        assert!(reply.starts_with("HTTP/1.1 200") && reply.ends_with("\"again\""), "{reply}");
    }
    until(|| !is_running(old_daemon));
}
