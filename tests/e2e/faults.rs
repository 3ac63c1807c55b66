//! Expiry, outages and crowds: no lapse, no leak, no false alarm.

use crate::support::*;

e2e!(an_expiring_token_is_replaced_without_a_lapse);
fn an_expiring_token_is_replaced_without_a_lapse(setup: Setup) {
    let cluster = setup.start();
    let caller = r#"
import http.client, os, signal, time
signal.signal(signal.SIGHUP, lambda *_: os.write(1, b"hup \n"))
consul = http.client.HTTPConnection("127.0.0.1", 8500)
while not time.sleep(0.1):
    consul.request("GET", "/v1/acl/token/self", headers={"X-Consul-Token": open("/secrets/consul_token").read()})
    reply = consul.getresponse()
    reply.read()
    os.write(1, b"%d\n" % reply.status)"#;
    let service = "service {\nname = \"native\"\nidentity {\naud = [\"consul.io\"]\nttl = \"1h\"\n}\n}";
    let task = Task::program("t", "/usr/bin/python3", &["-c", caller]).on_hup(cluster.expiring_method());
    // Without the delay, Nomad may log its service's token out before it has deregistered.
    let alloc = cluster.run("expiring", &[task.with(service).with("shutdown_delay = \"5s\"")]);
    let first = alloc.next_token("t", "");
    until_eq(|| alloc.notices("t"), 1);
    assert!(cluster.consul.token(&first).is_some(), "the old token outlasts the notice");
    until_eq(|| alloc.notices("t"), 2);

    let calls = alloc.await_lines("t", alloc.lines("t").len() + 10);
    assert!(calls.len() > 100);
    assert_eq!(calls.iter().find(|line| !["200", "hup "].contains(&line.as_str())), None);
    until_eq(
        || alloc.events("t"),
        vec!["Consul token replaced because it was due to expire; sent SIGHUP".to_owned(); 2],
    );
    assert_eq!(cluster.consul.instances("native"), 1);
    cluster.stop_job("expiring");
    until_eq(|| cluster.consul.instances("native"), 0);
    cluster.await_clean();
}

e2e!(a_token_that_expires_while_no_daemon_runs_is_replaced_once);
fn a_token_that_expires_while_no_daemon_runs_is_replaced_once(setup: Setup) {
    let cluster = setup.start();
    let alloc = cluster.run("away", &[Task::listener("t").jwt_ttl("1h").on_hup(cluster.expiring_method())]);
    alloc.await_state("t", "running");
    let old = alloc.token("t");
    cluster.stop("nomad", "INT");
    kill("TERM", cluster.daemon_pid());
    until(|| cluster.consul.token(&old).is_none());
    cluster.start("nomad");
    assert_eq!(cluster.consul.owner(&alloc.next_token("t", &old)), "t");
    alloc.await_event("t", "because it had expired");
    until_eq(|| (alloc.notices("t"), cluster.consul.our_tokens().len()), (1, 1));
    cluster.stop_job("away");
    alloc.await_state("t", "dead");
    assert_eq!((alloc.lines("t").len(), alloc.events("t").len()), (2, 1));
}

e2e!(an_outage_is_not_a_revocation);
fn an_outage_is_not_a_revocation(setup: Setup) {
    let cluster = setup.start();
    let [stays, goes] = ["stays", "goes"].map(|job| cluster.run(job, &[Task::signalled("t").jwt_ttl("1h")]));
    let before = [&stays, &goes].map(|alloc| (alloc.await_lines("t", 1), alloc.stamp("t")));
    let reports = || ["degraded", "recovered"].map(|word| stays.count_events("t", word));

    kill("STOP", cluster.pid("consul"));
    until_eq(reports, [1, 0]);
    kill("CONT", cluster.pid("consul"));
    until_eq(reports, [1, 1]);

    cluster.stop("consul", "KILL");
    until_eq(reports, [2, 1]);
    until_eq(|| cluster.attribute("consul.reachable"), "false".into());
    cluster.run("plain", &[Task::listener("t").anonymous()]).await_state("t", "running");
    cluster.stop_job("goes");
    goes.await_state("t", "dead");
    cluster.kill_daemon_now(cluster.daemon_pid());
    let patient =
        cluster.run_group("patient", "restart {\nattempts = 5\ndelay = \"1s\"\n}", &[Task::signalled("t")]);
    watch(
        || patient.events_of("t", "Driver Failure").concat(),
        |failure| failure.contains("cannot reach Consul"),
    );

    cluster.start("consul");
    patient.await_state("t", "running");
    until_eq(|| cluster.consul.our_tokens().len(), 2);
    assert_eq!(cluster.consul.owner(&stays.token("t")), "t");
    assert_eq!((stays.lines("t"), stays.stamp("t")), before[0]);
    until_eq(|| cluster.attribute("consul.reachable"), "true".into());
}

e2e!(a_task_whose_role_is_removed_runs_on_and_recovers);
fn a_task_whose_role_is_removed_runs_on_and_recovers(setup: Setup) {
    let cluster = setup.start_with_consul_client();
    let policy = cluster.consul.policy("some", "key \"a\" { policy = \"read\" }");
    let role = cluster.consul.role("roles-t", &policy);
    let alloc = cluster.run("roles", &[Task::signalled("t")]);
    alloc.await_lines("t", 1);
    let old = alloc.token("t");
    cluster.consul.must("DELETE", &format!("acl/role/{role}"), Json::Null);
    cluster.consul.revoke(&old);
    alloc.await_event("t", "has no binding rule that gives this task anything");
    alloc.await_renewals("t", 1);
    assert_eq!((alloc.events("t").len(), alloc.lines("t").len(), alloc.token("t")), (1, 1, old.clone()));

    cluster.consul.role("roles-t", &policy);
    assert_eq!(cluster.consul.owner(&alloc.next_token("t", &old)), "t");
    until_eq(|| (alloc.notices("t"), alloc.count_events("t", "recovered")), (1, 1));
    assert_eq!(alloc.state("t")["Restarts"], 0);
}

e2e!(a_hundred_short_lives_leave_no_token);
fn a_hundred_short_lives_leave_no_token(setup: Setup) {
    let cluster = setup.driver_logs().start();
    let groups = [("succeeds", 34, "exit 0"), ("fails", 33, "exit 1"), ("loops", 33, "kill -9 $$")];
    let groups = groups.map(|(name, count, script)| {
        let attempts = if name == "loops" { 2 } else { 0 };
        let more = format!(
            "count = {count}\nrestart {{\nattempts = {attempts}\ndelay = \"1s\"\nmode = \"fail\"\n}}"
        );
        group(
            name,
            &more,
            &[Task::script("t", &format!("test -s /secrets/consul_token && echo ran; {script}"))
                .jwt_ttl("1h")],
        )
    });
    let hcl = job("short", &groups)
        .replacen('\n', "\ntype = \"batch\"\n", 1)
        .replace("update { max_parallel = 0 }", "");
    let allocs = cluster.allocs(&cluster.submit(&hcl), 100);
    allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "dead"));
    assert_eq!(allocs.iter().map(|alloc| alloc.lines("t").len()).sum::<usize>(), 34 + 33 + 33 * 3);
    cluster.await_clean();
}

e2e!(a_hundred_revocations_at_once_keep_within_the_budget);
fn a_hundred_revocations_at_once_keep_within_the_budget(setup: Setup) {
    let cluster = setup.driver_logs().start();
    let allocs = cluster.run_many("crowd", 100, Task::signalled("t").jwt_ttl("1h"));
    let mark = format!("pid={},", cluster.daemon_pid());
    let connections = || shell("ss -Htnp state established 'dport = :8500'").matches(&mark).count();
    let mut most = watch(connections, |count| *count >= 50);

    std::thread::scope(|scope| {
        let deletions =
            scope.spawn(|| cluster.consul.our_tokens().iter().for_each(|id| cluster.consul.delete_token(id)));
        until(|| {
            most = most.max(connections());
            deletions.is_finished() && allocs.iter().all(|alloc| alloc.notices("t") > 0)
        });
    });
    assert!(most <= 64, "{most} connections");
    // Nomad's own login and registration.
    cluster.run("native", &[Task::listener("t").consul_default().with("service { name = \"native\" }")]);
    until_eq(|| cluster.consul.instances("native"), 1);
    for alloc in &allocs {
        assert_eq!((alloc.notices("t"), cluster.consul.owner(&alloc.token("t"))), (1, "t".into()));
    }
}
