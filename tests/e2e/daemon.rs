//! The daemon does not depend on the agent, and no task on another.

use std::fs;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::support::*;

fn await_healthy(cluster: &Cluster, job: &str) {
    until_eq(|| cluster.node()["Drivers"]["keeper"]["Healthy"].clone(), json!(true));
    cluster.run(job, &[Task::listener("t")]).await_lines("t", 1);
}

e2e!(tokens_are_replaced_while_the_agent_is_stopped_or_hung);
fn tokens_are_replaced_while_the_agent_is_stopped_or_hung(setup: Setup) {
    let cluster = setup.driver_logs().start();
    let allocs = cluster.run_many("crowd", 60, Task::signalled("t").jwt_ttl("1h"));
    allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "running"));
    let mut rounds = 0;
    let mut revoke_all = || {
        rounds += 1;
        cluster.consul.our_tokens().iter().for_each(|accessor| cluster.consul.delete_token(accessor));
        for alloc in &allocs {
            until_eq(|| alloc.notices("t"), rounds);
            assert_eq!(cluster.consul.owner(&alloc.token("t")), "t");
        }
    };

    kill("STOP", cluster.pid("nomad"));
    // As a busy plugin would, this fills the pipe through which the agent reads its log.
    shell(&format!(
        "yes '' | dd of=/proc/{}/fd/2 oflag=nonblock bs=1 2>/dev/null || true",
        cluster.plugin_pid()
    ));
    revoke_all();
    kill("CONT", cluster.pid("nomad"));

    cluster.stop("nomad", "INT");
    revoke_all();
    assert_says(&cluster.keeper(&["status"]).1, "No Nomad agent is connected");
    cluster.start("nomad");
    until_eq(|| allocs[59].count_events("t", "replaced because it was deleted"), 2);
}

e2e!(a_served_task_keeps_its_old_token_until_nomad_has_rendered_the_new_one);
fn a_served_task_keeps_its_old_token_until_nomad_has_rendered_the_new_one(setup: Setup) {
    let cluster = setup.start();
    let task = Task::listener("t").driver("raw_exec").jwt_ttl("1h").served("env = true");
    let control = Task::listener("control").jwt_ttl("1h").on_hup("logout_delay = \"3s\"");
    let alloc =
        cluster.run("served", &[Task::companion(&["t"]).consul("logout_delay = \"0s\""), task, control]);
    ["t", "control"]
        .iter()
        .for_each(|name| _ = (alloc.await_state(name, "running"), alloc.await_lines(name, 1)));
    let [old, controls] = ["t", "control"].map(|name| alloc.token(name));

    kill("STOP", cluster.pid("nomad"));
    let mut rotate = cluster.cli("nomad-driver-keeper").args(["rotate", &alloc.id]).spawn().unwrap();
    let new = alloc.next_token("t", &old);
    // The other task has the longer delay, so this one's token would have gone first.
    until(|| cluster.consul.token(&controls).is_none());
    assert_eq!(
        (cluster.consul.owner(&old), alloc.status("t")["state"].clone()),
        ("t".into(), json!("replacing"))
    );

    kill("CONT", cluster.pid("nomad"));
    until(|| cluster.consul.token(&old).is_none());
    assert_says(&alloc.read("t/secrets/consul.env"), &new);
    assert!(rotate.wait().unwrap().success());
}

e2e!(a_script_runs_once_across_an_agent_restart_and_an_upgrade);
fn a_script_runs_once_across_an_agent_restart_and_an_upgrade(setup: Setup) {
    let cluster = setup.start();
    let script = "echo begin >> local/log; until rm local/go 2>/dev/null; do sleep 0.1; done; sleep 4; echo end >> local/log";
    let block = format!(
        "change_mode = \"script\"\nchange_script {{\ncommand = \"/bin/sh\"\nargs = [\"-c\", {script:?}]\ntimeout = \"5m\"\n}}"
    );
    let alloc = cluster.run("script", &[Task::listener("t").jwt_ttl("1h").consul(&block)]);
    alloc.await_state("t", "running");
    let go = || fs::write(alloc.path("t/local/go"), "").unwrap();
    let log = || alloc.read("t/local/log").replace('\n', " ");

    alloc.revoke("t");
    until_eq(log, "begin ".into());
    cluster.restart_agent("INT");
    go();
    until_eq(|| alloc.count_events("t", "ran the change_script"), 1);
    assert_eq!(log(), "begin end ");

    alloc.revoke("t");
    until_eq(log, "begin end begin ".into());
    go();
    cluster.switch_release();
    until_eq(|| alloc.status("t")["state"].clone(), json!("ok"));
    assert_eq!(log(), "begin end begin end ");
}

e2e_spread!(a_dead_agent_leaves_nothing_in_the_next_ones_way, v1_11_3, v1_7_7);
fn a_dead_agent_leaves_nothing_in_the_next_ones_way(setup: Setup) {
    let cluster = setup.start();
    cluster.stop("nomad", "KILL");
    fs::remove_file(cluster.path("nomad/client/state.db")).unwrap();
    cluster.start("nomad");
    await_healthy(&cluster, "after-a-lost-database");

    // The agent waits for a daemon that is stopped, so it is caught before it has recorded its plugin.
    cluster.stop("nomad", "INT");
    let daemon = cluster.freeze_daemon();
    let mut start = Command::new(project("scripts/cluster"));
    let mut start = start.args(["start", &cluster.path(""), "nomad"]).stderr(Stdio::null()).spawn().unwrap();
    until(|| shell(&format!("flock -n {} true || echo locked", cluster.path("keeper"))) == "locked");
    cluster.stop("nomad", "KILL");
    start.wait().unwrap();
    kill("CONT", daemon);
    cluster.start("nomad");
    await_healthy(&cluster, "after-an-early-kill");
}

e2e!(a_daemon_that_hangs_is_replaced_and_an_idle_one_ends);
fn a_daemon_that_hangs_is_replaced_and_an_idle_one_ends(setup: Setup) {
    let cluster = setup.start();
    cluster.stop("nomad", "INT");
    let hung = cluster.freeze_daemon();
    cluster.start("nomad");
    await_healthy(&cluster, "after");
    assert!(!is_running(hung));

    cluster.stop_job("after");
    cluster.await_clean();
    let daemon = cluster.daemon_pid();
    cluster.stop("nomad", "INT");
    fs::remove_dir_all(cluster.path("keeper")).unwrap();
    until(|| !is_running(daemon));
    assert!(!fs::exists(cluster.path("keeper")).unwrap());
}

e2e!(nothing_that_hangs_holds_up_another_task_an_upgrade_or_the_agent);
fn nothing_that_hangs_holds_up_another_task_an_upgrade_or_the_agent(setup: Setup) {
    shell(
        "mkdir /run/bin && printf '#!/bin/sh\\ncase $3 in ldap) exec sleep 4242;; esac\\nexec /usr/bin/id \"$@\"' > /run/bin/id && chmod +x /run/bin/id",
    );
    let proxy = Proxy::start();
    let setup = setup.file("nomad.env", &format!("PATH=/run/bin:{}", std::env::var("PATH").unwrap()));
    let cluster =
        setup.plugin("log_collection = \"driver\"\nconsul { address = \"127.0.0.1:8600\" }").start();
    proxy.handle(|request| {
        if request.body.contains("\"job\":\"hanging\"") {
            std::thread::sleep(Duration::from_secs(3600));
        } else if request.body.contains("\"Name\":\"many\"") {
            std::thread::sleep(Duration::from_secs(9));
        }
        request.forward()
    });
    let bystander =
        cluster.run("bystander", &[Task::listener("t").jwt_ttl("1h").on_hup("service { name = \"t\" }")]);
    let frozen = cluster.run("frozen", &[Task::signalled("t").jwt_ttl("1h")]);
    [&bystander, &frozen]
        .iter()
        .for_each(|alloc| _ = (alloc.await_state("t", "running"), alloc.await_lines("t", 1)));
    kill("STOP", frozen.supervisor("t"));
    frozen.revoke("t");
    let again = "count = 8\nrestart {\nattempts = 100\ndelay = \"1s\"\ninterval = \"1h\"\n}";
    cluster.submit(&job("ldap", &[group("g", again, &[Task::listener("t").with("user = \"ldap\"")])]));
    cluster.submit(&job("hanging", &[group("g", again, &[Task::listener("t")])]));
    cluster.run("many", &[Task::listener("many").consul(&"service { name = \"many\" }\n".repeat(64))]);
    until(|| {
        let hanging = proxy.seen("login").iter().filter(|login| login.body.contains("hanging")).count();
        let is_registering = proxy.seen("register").iter().any(|call| call.body.contains("many"));
        hanging >= 8 && is_registering && processes(|line| line == "sleep 4242").len() >= 8
    });

    let upheavals: [&dyn Fn(); 3] = [&|| {}, &|| cluster.switch_release(), &|| cluster.restart_agent("INT")];
    for (round, upheaval) in upheavals.into_iter().enumerate() {
        upheaval();
        let token = bystander.revoke("t");
        until_eq(|| bystander.notices("t"), round + 1);
        until(|| proxy.seen("register").iter().any(|call| call.token == token));
        cluster
            .run(&format!("new{round}"), &[Task::listener("t").with("user = \"nobody\"")])
            .await_lines("t", 1);
    }
    kill("CONT", frozen.supervisor("t"));
    until_eq(|| (frozen.notices("t"), frozen.status("t")["state"].clone()), (1, json!("ok")));
}

e2e!(statistics_go_on_with_the_next_daemon_and_end_with_their_task);
fn statistics_go_on_with_the_next_daemon_and_end_with_their_task(setup: Setup) {
    let cluster = setup.file("nomad.d/stats.hcl", "telemetry { publish_allocation_metrics = true }").start();
    let alloc = cluster.run("measured", &[Task::listener("t").jwt_ttl("1h")]);
    let sampled_at = || {
        let stats = cluster.try_nomad("GET", &format!("client/allocation/{}/stats", alloc.id), Json::Null);
        stats.unwrap_or_default()["Tasks"]["t"]["Timestamp"].as_i64().unwrap_or(0)
    };
    until(|| sampled_at() > 0);

    cluster.kill_daemon();
    let killed_at = jiff::Timestamp::now().as_nanosecond() as i64;
    until(|| sampled_at() > killed_at);

    // An open call keeps the task's counters open.
    let has_counters =
        || shell(&format!("ls -l /proc/{}/fd || true", cluster.daemon_pid())).contains("memory.stat");
    assert!(has_counters());
    cluster.stop_job("measured");
    until(|| !has_counters());
}
