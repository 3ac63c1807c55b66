//! What a caller of the relay cannot get, change or make it keep. Any caller may be a task.

use std::collections::HashSet;
use std::process::Command;

use super::fixtures::*;
use crate::support::*;

/// A Connect-native job in bridge mode, whose task Nomad gives a pipe to the relay. It has this many JWTs in
/// files, which `jwt` reads.
fn launch_native<'a>(cluster: &'a Cluster, name: &str, jwts: usize) -> (Alloc<'a>, Caller) {
    let mut task = idle();
    for number in 0..jwts {
        let fields = format!("name = \"i{number}\"\naud = [\"consul.io\"]\nttl = \"8760h\"\nfile = true");
        task = task.with(&format!("identity {{\n{fields}\n}}"));
    }
    let service = format!(
        "service {{\nname = {name:?}\nport = \"8080\"\ntask = \"t\"\nconnect {{ native = true }}\n}}"
    );
    let more = format!("network {{ mode = \"bridge\" }}\n{service}");
    let alloc = cluster.launch(&job(name, &[group("g", &more, &[task])]));
    until_eq(|| cluster.consul.instances(name), 1);
    let caller = Caller::through(&alloc.path("alloc/tmp/consul_http.sock"), &alloc.token("t"));
    (alloc, caller)
}

fn jwt(alloc: &Alloc, number: usize) -> String {
    alloc.read(&format!("t/secrets/nomad_i{number}.jwt"))
}

fn register(caller: &Caller, service: Json) -> Answer {
    caller.send("PUT", "agent/service/register", service)
}

/// Nomad logs out only what it logged in for, so the logins that a task made in its name are left to `sweep`.
#[track_caller]
fn stop_and_sweep(cluster: &Cluster, jobs: &[&str]) {
    for job in jobs {
        cluster.stop_job(job);
    }
    until_eq(|| cluster.consul.get("agent/services"), json!({}));
    until(|| {
        cluster.keeper(&["sweep", "--min-age=0s", "--yes"]);
        cluster.status()["tokens"] == json!([])
    });
    cluster.await_no_trace();
}

#[track_caller]
fn assert_limited(answer: &Answer, limit: &str) {
    assert_eq!(answer.status, 429, "{answer:?}");
    assert_says(&answer.text().replace(',', ""), limit);
}

e2e_spread!(a_caller_gets_and_changes_only_what_is_its_own, v1_11_3, v1_7_7, v1_9_7);
fn a_caller_gets_and_changes_only_what_is_its_own(setup: Setup) {
    let cluster = setup.relay("").file("nomad.d/trace.hcl", "log_level = \"trace\"").start_relayed();
    let (ours, caller) = launch_native(&cluster, "ours", 1);
    let (theirs, their_caller) = launch_native(&cluster, "theirs", 1);
    no_other_user_opens_the_sockets();
    only_a_task_reads_its_token(&ours, &caller);
    anothers_services_are_out_of_reach(&cluster, &caller, &their_caller);
    anothers_tokens_are_out_of_reach(&ours, &caller, &theirs);
    an_alias_works_only_at_the_relay_and_until_its_logout(&ours);
    stop_and_sweep(&cluster, &["theirs"]);
}

fn no_other_user_opens_the_sockets() {
    let connect = "import socket, sys; socket.socket(socket.AF_UNIX).connect(sys.argv[1])";
    for socket in [HTTP_SOCKET, &HTTP_SOCKET.replace("http", "grpc")] {
        let connect_as = |user: &str| {
            let mut command = Command::new("setpriv");
            command.args(["--reuid", user, "--regid", user, "--clear-groups"]);
            text(&command.args(["/usr/bin/python3", "-c", connect, socket]).output().unwrap())
        };
        assert_eq!(connect_as("0"), "");
        assert_says(&connect_as("65534"), "PermissionError");
    }
}

fn only_a_task_reads_its_token(alloc: &Alloc, caller: &Caller) {
    let consul = &alloc.cluster.consul;
    // A request that was forwarded would find this.
    consul.must("PUT", "kv/_keeper/token", json!("planted"));
    assert_eq!(caller.get("kv/_keeper/token?raw").text(), alloc.token("t"));
    let service = alloc.live_token("service:ours");
    let unknown = "00000000-1111-2222-3333-444444444444";
    for token in ["", PLACEHOLDER, unknown, &service, alloc.cluster.client_token(), &consul.root_token] {
        for path in ["kv/_keeper/token", "kv/_keeper/token?raw", "kv/_keeper/token?index=1&wait=1s"] {
            let answer = caller.with_token(token).get(path);
            assert_eq!(answer.status, 403, "{path}: {answer:?}");
        }
    }
}

fn anothers_services_are_out_of_reach(cluster: &Cluster, caller: &Caller, other: &Caller) {
    // Both tasks are named `t`, so Consul alone would let either have this service.
    let service = json!({"ID": "taken", "Name": "t", "Port": 1, "Check": {"CheckID": "alive", "TTL": "1h"}});
    assert_eq!(register(other, service).status, 200);
    let before = cluster.consul.get("agent/services");
    let nomads = string(&cluster.consul.get("catalog/service/theirs")[0]["ServiceID"]);
    for attempt in [
        register(caller, json!({"ID": "taken", "Name": "t", "Port": 2})),
        register(caller, json!({"ID": nomads, "Name": "t"})),
        register(caller, json!({"ID": "new", "Name": "t", "Check": {"CheckID": "alive", "TTL": "1s"}})),
        caller.send("PUT", &format!("agent/service/deregister/{nomads}"), Json::Null),
        caller.with_token("").send("PUT", &format!("agent/service/deregister/{nomads}"), Json::Null),
    ] {
        assert_eq!(attempt.status, 403, "{attempt:?}");
    }
    assert_eq!(cluster.consul.get("agent/services"), before);

    // The refused deregistrations have not made the relay forget the service.
    let theirs = cluster.allocs("theirs", 1).remove(0);
    cluster.consul.must("PUT", &format!("agent/service/deregister/{nomads}"), Json::Null);
    cluster.consul.revoke(&theirs.live_token("service:theirs"));
    until_eq(|| cluster.consul.get("agent/services")[&nomads]["Service"].clone(), json!("theirs"));
}

fn anothers_tokens_are_out_of_reach(ours: &Alloc, caller: &Caller, theirs: &Alloc) {
    let consul = &ours.cluster.consul;
    assert_eq!(caller.log_in(&jwt(theirs, 0)).status, 200);
    let before = HashSet::<String>::from_iter(consul.login_tokens());

    // The claims of a login that the relay keeps, under another signature.
    let (their_jwt, our_jwt) = (jwt(theirs, 0), jwt(ours, 0));
    let forged = format!("{}.{}", their_jwt.rsplit_once('.').unwrap().0, our_jwt.rsplit_once('.').unwrap().1);
    let answer = caller.log_in(&forged);
    assert!(answer.status >= 400 && !answer.text().contains("SecretID"), "{answer:?}");

    let accessor = string(&theirs.status("t")["accessor"]);
    assert_eq!(caller.with_token(&accessor).send("POST", "acl/logout", Json::Null).status, 403);
    for method in ["GET", "DELETE"] {
        assert_eq!(caller.send(method, &format!("acl/token/{accessor}"), Json::Null).status, 403);
    }
    assert_eq!(HashSet::from_iter(consul.login_tokens()), before);
}

fn an_alias_works_only_at_the_relay_and_until_its_logout(alloc: &Alloc) {
    let alias = alloc.token("t");
    let (direct, relayed) = (Caller::direct(&alias), Caller::relayed(&alias));
    assert_eq!(direct.get("kv/app/greeting").status, 200);
    alloc.cluster.consul.revoke(&alias);
    assert_eq!([&direct, &relayed].map(|caller| caller.get("kv/app/greeting").status), [403, 200]);
    assert_eq!(relayed.get("acl/token/self").json()["SecretID"], alias);

    let successor = alloc.live_token("t");
    alloc.cluster.stop_job("ours");
    until(|| alloc.cluster.consul.token(&successor).is_none());
    for path in ["kv/app/greeting", "kv/_keeper/token", "acl/token/self"] {
        assert_eq!(relayed.get(path).status, 403, "{path}");
    }
}

e2e_spread!(an_allocation_makes_the_relay_keep_only_so_much, v1_9_7, v1_7_7, v1_11_3);
fn an_allocation_makes_the_relay_keep_only_so_much(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let (many, caller) = launch_native(&cluster, "many", 128);
    aliases_are_limited(&many, &caller);
    logins_are_limited(&many, &caller);
    services_and_checks_are_limited(&caller);
    // The limits are those of one allocation.
    let (_, caller) = launch_native(&cluster, "large", 0);
    definitions_are_limited(&caller);
    stop_and_sweep(&cluster, &["many", "large"]);
}

fn aliases_are_limited(alloc: &Alloc, caller: &Caller) {
    let consul = &alloc.cluster.consul;
    let before = consul.login_tokens().len();
    let secrets = Vec::from_iter((0..40).map(|_| string(&caller.log_in(&jwt(alloc, 0)).json()["SecretID"])));
    assert_eq!(HashSet::<&String>::from_iter(&secrets).len(), 32);
    assert_eq!(secrets[39], secrets[31]);
    until_eq(|| consul.login_tokens().len(), before + 32);
}

fn logins_are_limited(alloc: &Alloc, caller: &Caller) {
    // A task's `secrets/` has no room for 256 JWTs, but each is a login of its own at each method.
    alloc.cluster.auth_method("second", json!({}));
    // With Nomad's two, for the task and the service, these make 256.
    for number in 0..127 {
        for method in ["nomad-workloads", "second"] {
            caller.log_in_at(method, &jwt(alloc, number)).json();
        }
    }
    assert_limited(&caller.log_in(&jwt(alloc, 127)), "256");
    // One of the logins has 32 aliases.
    until_eq(|| alloc.cluster.consul.login_tokens().len(), 256 + 31);
    assert_eq!(items(&alloc.cluster.status()["tokens"]).count(), 256);
}

fn services_and_checks_are_limited(caller: &Caller) {
    let service = |number: usize, checks: usize| json!({"ID": format!("s{number}"), "Name": "t", "Checks": vec![json!({"TTL": "1h"}); checks]});
    // With Nomad's own service, these make 1,024.
    for number in 0..33 {
        let answer = register(caller, service(number, 30));
        assert_eq!(answer.status, 200, "{answer:?}");
    }
    assert_limited(&register(caller, service(33, 0)), "1024");
    assert_eq!(caller.get("agent/service/s33").status, 404);
    assert_eq!(register(caller, service(0, 30)).status, 200, "one that it has counts once");
}

fn definitions_are_limited(caller: &Caller) {
    let service =
        |number: usize| json!({"ID": format!("large{number}"), "Name": "t", "Tags": ["x".repeat(400_000)]});
    for number in 0..10 {
        let answer = register(caller, service(number));
        assert_eq!(answer.status, 200, "{answer:?}");
    }
    assert_limited(&register(caller, service(10)), "4 MiB");
}
