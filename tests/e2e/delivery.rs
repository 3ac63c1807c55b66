//! A credential's consumers do not wait for each other, and none gives up.

use std::fs;

use crate::support::*;

fn file(destination: &str, data: &str) -> String {
    format!("file {{\ndestination = {destination:?}\ndata = {data:?}\n}}\n")
}

fn script(command: &str, args: &[&str]) -> String {
    format!(
        "change_mode = \"script\"\nchange_script {{\ncommand = {command:?}\nargs = {args:?}\ntimeout = \"1h\"\n}}\n"
    )
}

e2e!(a_slow_notice_holds_up_neither_the_next_token_nor_a_stop);
fn a_slow_notice_holds_up_neither_the_next_token_nor_a_stop(setup: Setup) {
    let cluster = setup.start();
    let service = "service { name = \"t\" }";
    let drains =
        Task::script("t", "trap 'touch local/busy' INT; touch local/up; while :; do sleep 9 & wait; done")
            .consul(&format!("splay = \"0s\"\nkill_timeout = \"1h\"\n{service}"));
    let scripted = Task::script("t", "touch local/up; exec sleep 9999")
        .consul(&(script("/bin/sh", &["-c", "touch local/busy; exec sleep 9999"]) + service));
    for (job, task) in [("drains", drains), ("scripted", scripted)] {
        // The process outlasts the test, so only a deregistration that does not wait for it can be seen.
        let alloc = cluster.run(job, &[task.with("kill_signal = \"SIGCONT\"\nkill_timeout = \"30s\"")]);
        alloc.await_state("t", "running");
        until(|| alloc.path("t/local/up").exists() && cluster.consul.instances("t") == 1);
        alloc.revoke("t");
        until(|| alloc.path("t/local/busy").exists());
        assert_eq!(cluster.consul.owner(&alloc.revoke("t")), "t");
        cluster.stop_job(job);
        until_eq(|| cluster.consul.instances("t"), 0);
        assert_eq!((alloc.state("t")["State"].clone(), alloc.events("t")), (json!("running"), vec![]));
    }
}

e2e!(a_script_that_could_not_be_launched_is_tried_again);
fn a_script_that_could_not_be_launched_is_tried_again(setup: Setup) {
    let cluster = setup.start();
    let alloc = cluster.run("late", &[Task::listener("t").consul(&script("/local/reload", &[]))]);
    alloc.await_state("t", "running");
    alloc.revoke("t");
    alloc.await_event("t", "could not be launched");
    assert_eq!(alloc.count_events("t", "ran the change_script"), 0);
    alloc
        .sh("t", "cd /local; printf '#!/bin/sh\\necho ran >> /local/log' > new; chmod +x new; mv new reload");
    alloc.await_event("t", "ran the change_script");
    assert_eq!(alloc.read("t/local/log"), "ran\n");
}

e2e!(large_files_rotate_and_a_spoilt_one_keeps_no_process_on_a_dead_token);
fn large_files_rotate_and_a_spoilt_one_keeps_no_process_on_a_dead_token(setup: Setup) {
    let cluster = setup
        .file("nomad.d/trace.hcl", "")
        .file("nomad-server.d/limits.hcl", "server { job_max_source_size = \"0\" }")
        .start();
    let padding = "x".repeat(256 * 1024 - "{{token}}".len());
    let large = |count| {
        String::from_iter(
            (0..count).map(|n| file(&format!("secrets/{n}"), &format!("{{{{token}}}}{padding}"))),
        )
    };
    let fits = cluster.run("fits", &[Task::listener("t").on_hup(&large(3))]);
    let too_many = cluster.run("too-many", &[Task::listener("t").on_hup(&large(4))]);
    let spoilt = cluster.run("spoilt", &[Task::listener("t").on_hup(&file("local/app", "{{token}}"))]);

    fits.await_lines("t", 1);
    let written_once =
        || shell(&format!("stat -c '%i %y' {}*", cluster.path(&format!("keeper/files/{}", fits.id))));
    let before = written_once();
    let token = fits.revoke("t");
    until_eq(|| fits.notices("t"), 1);
    assert!((0..3).all(|n| fits.read(&format!("t/secrets/{n}")) == format!("{token}{padding}")));
    assert!(written_once() == before && cluster.records().len() < 10_000);
    assert_says(&too_many.failure("t"), "raise the task's resources.secrets");

    spoilt.await_state("t", "running");
    spoilt.await_lines("t", 1);
    spoilt.sh("t", "rm local/app && mkdir local/app");
    let token = spoilt.revoke("t");
    assert_eq!(spoilt.await_lines("t", 2)[1], format!("hup env= file={token}"));
    assert_says(&spoilt.await_event("t", "degraded"), "local/app");
    // A program that reads that file hears again when the file is right.
    spoilt.sh("t", "rmdir local/app");
    until_eq(|| (spoilt.notices("t"), spoilt.read("t/local/app")), (2, token));
}

e2e!(a_lost_service_comes_back_and_maintenance_stays);
fn a_lost_service_comes_back_and_maintenance_stays(setup: Setup) {
    let cluster = setup.start_with_consul_client();
    let consul = &cluster.consul;
    let alloc =
        cluster.run("web", &[Task::listener("t").on_hup("logout_delay = \"0s\"\nservice { name = \"t\" }")]);
    until_eq(|| consul.instances("t"), 1);
    let id = string(&consul.get("catalog/service/t")[0]["ServiceID"]);

    cluster.stop("consul", "KILL");
    fs::remove_dir_all(cluster.path("consul/services")).unwrap();
    cluster.start("consul");
    until(|| consul.get("agent/services")[&id].is_object() && consul.instances("t") == 1);

    run(cluster.cli("consul").args(["maint", "-enable", "-service", &id]));
    let old = alloc.token("t");
    assert!(cluster.keeper(&["rotate", &alloc.id]).0);
    // The old token goes only when the service has the new one.
    until(|| consul.token(&old).is_none());
    cluster.switch_release();
    alloc.await_renewals("t", 1);
    assert_says(&run(cluster.cli("consul").arg("maint")), &id);
}

e2e!(a_failing_logout_is_reported_and_finished_later);
fn a_failing_logout_is_reported_and_finished_later(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start();
    proxy.handle(|request| {
        if request.is("logout") { Reply::new(403, "Endpoint is blocked") } else { request.forward() }
    });
    let alloc = cluster.run("stuck", &[Task::listener("t").on_hup("logout_delay = \"0s\"")]);
    alloc.await_state("t", "running");
    cluster.keeper(&["rotate", &alloc.id]);
    assert_says(&alloc.await_event("t", "cannot be logged out"), "block_endpoints");
    let size = || cluster.records().len();
    let (before, attempts) =
        (watch(size, |_| cluster.records().contains("\"used_by\":[]")), proxy.seen("logout").len());
    until(|| proxy.seen("logout").len() >= attempts + 2);
    assert_eq!((size(), alloc.status("t")["pending_logouts"].clone()), (before, json!(1)));

    cluster.stop_job("stuck");
    until_eq(|| alloc.status("t")["state"].clone(), json!("cleanup"));
    assert_says(&cluster.keeper(&["status"]).1, "cannot be logged out");
    proxy.handle(Request::forward);
    cluster.await_clean();
}

e2e!(a_gated_task_is_released_though_the_daemon_is_replaced_in_the_grace_period);
fn a_gated_task_is_released_though_the_daemon_is_replaced_in_the_grace_period(setup: Setup) {
    let cluster = setup.start();
    let task = Task::listener("t").driver("raw_exec").served("env = true");
    let alloc = cluster.run("gated", &[Task::companion(&["t"]).consul("auth_method = \"nope\""), task]);
    alloc.await_event("t", "degraded");
    // Nomad's own read of the gate ends with its task, so this one stands in for it.
    let gate = alloc.path("t/.keeper-gate");
    let reader = std::thread::spawn(move || fs::read_to_string(gate).unwrap());
    cluster.stop_job("gated");
    alloc.await_state("keeper", "dead");
    cluster.switch_release();
    until(|| reader.is_finished());
    alloc.await_state("t", "dead");
    assert_eq!(alloc.lines("t"), [""; 0]);
    cluster.await_clean();
}
