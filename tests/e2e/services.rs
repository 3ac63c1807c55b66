//! Services of our own, with a Consul client agent in front of the server.

use std::sync::mpsc::channel;

use crate::support::*;

const PORT: &str = "network {\nport \"http\" {}\n}";
const CHECK: &str = "check {\ntype = \"http\"\npath = \"/up\"\ninterval = \"1s\"\ntimeout = \"60s\"\n}";

fn service(name: &str, more: &str) -> String {
    format!("service {{\nname = {name:?}\n{more}\n}}\n")
}

/// Task `t` may register the service `t`.
fn advertised(script: &str, more: &str) -> Task {
    Task::script("t", script)
        .jwt_ttl("1h")
        .consul(&format!("change_mode = \"noop\"\n{more}\n{}", service("t", "")))
}

fn await_nothing_left(cluster: &Cluster) {
    until_eq(|| cluster.consul.instances("t"), 0);
    cluster.await_clean();
}

e2e!(a_service_survives_its_tokens);
fn a_service_survives_its_tokens(setup: Setup) {
    let cluster = setup.start_with_consul_client();
    let block = service("t", &format!("port = \"http\"\ntags = [\"a b\"]\nmeta {{ k = \"v\" }}\n{CHECK}"))
        + &service("forbidden", "");
    let web = Task::script("t", "touch local/up; exec busybox httpd -f -p $NOMAD_PORT_http -h local");
    let web = web.consul(&format!(
        "change_mode = \"noop\"\nlogout_delay = \"0s\"\n{}\n{block}",
        cluster.expiring_method()
    ));
    let alloc = cluster.run_group("web", PORT, &[web]);
    let health = || cluster.consul.get("health/checks/t")[0]["Status"].clone();
    until_eq(health, json!("passing"));
    let entry = cluster.consul.get("catalog/service/t")[0].clone();
    assert_eq!((&entry["ServiceTags"], &entry["ServiceMeta"]), (&json!(["a b"]), &json!({"k": "v"})));
    alloc.await_event("t", "lacks service:write on \"forbidden\"");

    let mut token = alloc.revoke("t");
    for _expiry in 0..2 {
        until(|| {
            assert_eq!(health(), "passing");
            alloc.token("t") != token
        });
        until(|| cluster.consul.token(&token).is_none());
        token = alloc.token("t");
    }
    assert_eq!(cluster.consul.get("catalog/service/t")[0]["CreateIndex"], entry["CreateIndex"]);
    std::fs::remove_file(alloc.path("t/local/up")).unwrap();
    until_eq(health, json!("critical"));
    alloc.await_event("t", "of service \"t\" is critical");
    cluster.stop_job("web");
    await_nothing_left(&cluster);
}

e2e!(no_way_of_stopping_leaves_an_orphan);
fn no_way_of_stopping_leaves_an_orphan(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start_with_consul_client();
    let start = |name: &str, more| {
        let alloc = cluster
            .run(name, &[advertised("trap 'echo bye; exit' INT; touch local/ready; sleep 999 & wait", more)]);
        alloc.await_state("t", "running");
        until(|| alloc.path("t/local/ready").exists());
        until_eq(|| cluster.consul.instances("t"), 1);
        alloc
    };

    let draining = start("drains", "deregister_delay = \"5s\"");
    cluster.stop_job("drains");
    until_eq(|| cluster.consul.instances("t"), 0);
    assert_eq!((draining.lines("t").len(), cluster.consul.our_tokens().len()), (0, 1));
    assert_eq!(draining.await_lines("t", 1), ["bye"]);
    await_nothing_left(&cluster);

    start("crashes", "").sh("t", "kill -9 -1");
    await_nothing_left(&cluster);

    // The daemon is kept from noticing the deletion until it needs the token for the stop.
    let alloc = start("revoked", "");
    proxy.handle(
        |request| if request.is("login") { Reply::new(500, "No cluster leader") } else { request.forward() },
    );
    cluster.consul.revoke(&alloc.token("t"));
    cluster.stop_job("revoked");
    alloc.await_state("t", "dead");
    proxy.handle(Request::forward);
    await_nothing_left(&cluster);

    for agent in ["consul", "consul-server"] {
        let alloc = start(agent, "");
        cluster.stop(agent, "KILL");
        cluster.stop_job(agent);
        alloc.await_state("t", "dead");
        cluster.start(agent);
        await_nothing_left(&cluster);
    }

    let steps = ["service/deregister", "token/self?consistent", "acl/logout"];
    for (round, (step, is_done)) in
        steps.into_iter().flat_map(|step| [(step, false), (step, true)]).enumerate()
    {
        let alloc = start(&format!("killed{round}"), "");
        let (daemon, (killed, was_killed), once) = (cluster.daemon_pid(), channel(), std::sync::Once::new());
        proxy.handle(move |request| {
            if request.is(step) {
                once.call_once(|| {
                    is_done.then(|| request.forward());
                    kill("KILL", daemon);
                    killed.send(()).unwrap();
                });
            }
            request.forward()
        });
        cluster.stop_job(&format!("killed{round}"));
        until(|| was_killed.try_recv().is_ok());
        alloc.await_lines("t", 1);
        until_eq(|| (cluster.consul.instances("t"), cluster.consul.our_tokens()), (0, vec![]));
        cluster.await_clean();
    }
}

e2e!(a_hundred_crash_loops_leave_no_orphan);
fn a_hundred_crash_loops_leave_no_orphan(setup: Setup) {
    let cluster = setup.driver_logs().start_with_consul_client();
    let restart = "count = 100\nrestart {\nattempts = 2\ndelay = \"1s\"\nmode = \"fail\"\n}";
    let looping = job("loops", &[group("g", restart, &[advertised("echo up; sleep 2; exit 1", "")])]);
    let allocs = cluster.allocs(&cluster.submit(&looping), 100);
    let (mut random, mut revoked, mut most) = (fastrand::Rng::with_seed(1), 0, 0);
    until_none_left(|| {
        for accessor in cluster.consul.our_tokens().iter().filter(|_| random.u8(..12) == 0) {
            cluster.consul.delete_token(accessor);
            revoked += 1;
        }
        most = most.max(cluster.consul.instances("t"));
        let listed = cluster.nomad("GET", "allocations", Json::Null);
        allocs.len() - items(&listed).filter(|alloc| alloc["TaskStates"]["t"]["State"] == "dead").count()
    });
    assert!(revoked > 10 && most > 1, "{revoked} revocations, {most} instances");
    await_nothing_left(&cluster);
}
