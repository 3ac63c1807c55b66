//! What keeper must notice: a restored snapshot, and a token file that Nomad writes over. And what it
//! must not misread: a restart of the Consul agent.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::time::{Duration, Instant};

use crate::support::*;

/// A watch that misses the restore sleeps for the rest of its wait, which is a minute or more.
const WELL_BEFORE_A_WAIT_ENDS: Duration = Duration::from_secs(30);

fn sleeper(name: &str, consul_options: &str) -> Task {
    let options = format!("change_mode = \"noop\"\nsplay = \"0s\"\n{consul_options}");
    Task::script(name, "exec sleep 999").jwt_ttl("1h").consul(&options)
}

/// A job of one allocation with the tasks `t0`, `t1` and so on.
fn run_sleepers<'a>(cluster: &'a Cluster, job: &str, count: usize) -> Alloc<'a> {
    let tasks: Vec<_> = (0..count).map(|n| sleeper(&format!("t{n}"), "")).collect();
    let alloc = cluster.run(job, &tasks);
    for n in 0..count {
        alloc.await_state(&format!("t{n}"), "running");
    }
    alloc
}

fn snapshot(cluster: &Cluster, command: &str) {
    run(cluster.cli("consul").args(["snapshot", command, "/run/consul.snap"]));
}

fn current_accessors(cluster: &Cluster) -> BTreeSet<String> {
    items(&cluster.status()["tokens"]).map(|token| string(&token["accessor"])).collect()
}

fn accessor(alloc: &Alloc, task: &str) -> String {
    string(&alloc.cluster.consul.token(&alloc.token(task)).unwrap()["AccessorID"])
}

/// Restores a snapshot that has the tokens of `older` tasks and lacks those of `newer` ones.
fn assert_a_restore_is_noticed(cluster: &Cluster, older: usize, newer: usize) {
    run_sleepers(cluster, "older", older);
    let survivors = current_accessors(cluster);
    snapshot(cluster, "save");
    let alloc = run_sleepers(cluster, "newer", newer);
    let tokens = || Vec::from_iter((0..newer).map(|n| alloc.token(&format!("t{n}"))));

    // The second time, another login lifts the table's index above its old value straight away.
    for has_other_logins in [false, true] {
        let removed = tokens();
        snapshot(cluster, "restore");
        let restored = Instant::now();
        if has_other_logins {
            cluster.consul.must("PUT", "acl/token", json!({}));
        }
        until(|| tokens().iter().all(|token| !removed.contains(token)));
        let took = restored.elapsed();
        println!("{newer} tokens were replaced in {took:?}");
        assert!(took < WELL_BEFORE_A_WAIT_ENDS, "{took:?}");

        until_eq(|| BTreeSet::from_iter(cluster.consul.our_tokens()), current_accessors(cluster));
        assert!(current_accessors(cluster).is_superset(&survivors));
        until(|| items(&cluster.status()["tokens"]).all(|token| token["state"] == "ok"));
    }
}

e2e!(tokens_that_a_restore_removes_are_replaced_over_http);
fn tokens_that_a_restore_removes_are_replaced_over_http(setup: Setup) {
    // There are 50 watch slots, so 10 of the newer tokens are parked and 10 are polled.
    assert_a_restore_is_noticed(&setup.driver_logs().start(), 40, 20);
}

e2e!(tokens_that_a_restore_removes_are_replaced_over_https);
fn tokens_that_a_restore_removes_are_replaced_over_https(setup: Setup) {
    let options = "consul {\naddress = \"https://127.0.0.1:8501\"\nca_file = \"/run/tls/ca.pem\"\n\
        cert_file = \"/run/tls/cert.pem\"\nkey_file = \"/run/tls/key.pem\"\n}";
    assert_a_restore_is_noticed(&setup.with_tls().plugin(options).start(), 1, 3);
}

e2e!(sweep_deletes_revived_tokens_and_none_that_may_be_in_use);
fn sweep_deletes_revived_tokens_and_none_that_may_be_in_use(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    let consul = &cluster.consul;
    let tasks = [sleeper("quick", "logout_delay = \"0s\""), sleeper("slow", "logout_delay = \"24h\"")];
    let alloc = cluster.run("revived", &tasks);
    alloc.await_state("quick", "running");
    alloc.await_state("slow", "running");
    let rotate = |task| assert!(cluster.keeper(&["rotate", &alloc.id, task]).0);
    let await_settled = || {
        until(|| {
            let existing = BTreeSet::from_iter(consul.our_tokens());
            let is_ok = items(&cluster.status()["tokens"]).all(|token| token["state"] == "ok");
            is_ok && current_accessors(&cluster).is_subset(&existing)
        })
    };

    // The first token of "slow" waits a day for its logout, and `doctor` fails to log its own out.
    rotate("slow");
    proxy.handle(|request| if request.is("logout") { Reply::new(500, "") } else { request.forward() });
    assert_says(&cluster.keeper(&["doctor", &alloc.id, "quick"]).1, "the logout failed");
    proxy.handle(Request::forward);

    let revived = accessor(&alloc, "quick");
    snapshot(&cluster, "save");
    rotate("quick");
    until(|| !consul.our_tokens().contains(&revived));
    snapshot(&cluster, "restore");
    await_settled();

    // This is how a login looks whose reply has yet to reach the plugin.
    let login = proxy.seen("login").pop().unwrap();
    assert_eq!(login.forward().status, 200);
    let mut expected = BTreeSet::from_iter(consul.our_tokens());
    assert_eq!(expected.len(), 6);

    let sweep = |args: &[&str]| run(cluster.cli("nomad-driver-keeper").arg("sweep").args(args));
    assert!(!sweep(&[]).contains(&revived), "it is younger than the default --min-age");
    assert_says(&sweep(&["--min-age=0s", "--yes"]), "Deleted 1 of 1");
    expected.remove(&revived);
    assert_eq!(BTreeSet::from_iter(consul.our_tokens()), expected);
    assert_says(&sweep(&["--state-dir=/run/elsewhere"]), "running allocations were not checked");
}

e2e!(a_restart_of_the_consul_agent_does_not_shorten_the_waits);
fn a_restart_of_the_consul_agent_does_not_shorten_the_waits(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    run_sleepers(&cluster, "idle", 1);
    // The first read has no index yet, and the second parks. Only a query that fails after about
    // 30 s can be mistaken for one that a proxy cut.
    until(|| proxy.seen("wait=").len() >= 2);
    let parked = Instant::now();
    until(|| parked.elapsed() > Duration::from_secs(30));
    let before = proxy.seen("wait=").len();
    cluster.stop("consul", "KILL");
    cluster.start("consul");
    let queries = watch(|| proxy.seen("wait="), |queries| queries.len() >= before + 2);
    assert!(queries.iter().all(|query| query.is("wait=60s")), "{queries:#?}");
}

e2e!(a_write_that_is_never_closed_is_undone);
fn a_write_that_is_never_closed_is_undone(setup: Setup) {
    let cluster = setup.start();
    let alloc = cluster.run("overwritten", &[sleeper("t", "connect = true")]);
    alloc.await_state("t", "running");
    let token = alloc.token("t");
    for path in ["t/secrets/si_token", "t/secrets/consul_token"] {
        // From 2.0.3 Nomad writes si_token like this at each prestart, and keeps the file open.
        let mut file = fs::File::create(alloc.path(path)).unwrap();
        file.write_all(b"nomads-token").unwrap();
        until_eq(|| alloc.read(path), token.clone());
    }
}
