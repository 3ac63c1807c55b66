//! What a job gets under default settings, around a restart, a reboot or a failed start.

use crate::support::*;

e2e!(a_denied_variable_stays_out_after_a_new_token);
fn a_denied_variable_stays_out_after_a_new_token(setup: Setup) {
    let cluster = setup.plugin("denied_envvars = [\"CONSUL_TOKEN\"]").start();
    let task =
        Task::listener("t").config("denied_envvars = [\"CONSUL_HTTP_TOKEN\"]").consul("splay = \"0s\"");
    let alloc = cluster.run("denied", &[task]);
    alloc.await_state("t", "running");
    alloc.await_lines("t", 1);
    let token = alloc.revoke("t");
    assert_eq!(alloc.await_lines("t", 2)[1], format!("start env= file={token}"));
    assert_eq!(alloc.sh("t", "echo \"[$CONSUL_HTTP_TOKEN$CONSUL_TOKEN]\""), "[]");
}

e2e!(a_token_restart_lets_the_process_drain_and_reports_a_kill);
fn a_token_restart_lets_the_process_drain_and_reports_a_kill(setup: Setup) {
    let cluster = setup.start();
    let script = "trap 'sleep 10; echo drained; exit' INT; echo up; while :; do sleep 9 & wait; done";
    let task = |name, block: &str| Task::script(name, script).consul(&format!("splay = \"0s\"\n{block}"));
    let alloc = cluster.run("drains", &[task("usual", ""), task("hasty", "kill_timeout = \"1s\"")]);
    for name in ["usual", "hasty"] {
        alloc.await_state(name, "running");
        alloc.await_lines(name, 1);
        alloc.revoke(name);
    }
    assert_says(
        &alloc.await_event("hasty", "restarted the process"),
        "was killed because it had not ended after 1s",
    );
    assert!(alloc.await_event("usual", "replaced").ends_with("restarted the process"));
    assert_eq!(alloc.await_lines("usual", 3), ["up", "drained", "up"]);
}

e2e!(after_a_reboot_the_token_is_in_memory_or_that_is_reported, v1_7_7, v1_11_3);
fn after_a_reboot_the_token_is_in_memory_or_that_is_reported(setup: Setup) {
    let disk = tempfile::tempdir_in("/var/tmp").unwrap();
    shell(&format!(
        "mkdir -p /run/c/nomad/alloc && mount --bind {} /run/c/nomad/alloc",
        disk.path().display()
    ));
    let cluster = setup.start();
    let again = "ephemeral_disk { size = 11 }\nrestart {\nattempts = 5\ndelay = \"1s\"\n}";
    let task = || Task::listener("t").jwt_ttl("1h").with("logs {\nmax_files = 1\nmax_file_size = 1\n}");
    let [usual, littered] = ["usual", "littered"].map(|job| cluster.run_group(job, again, &[task()]));
    [&usual, &littered]
        .iter()
        .for_each(|alloc| _ = (alloc.await_state("t", "running"), alloc.await_lines("t", 1)));
    let old = usual.token("t");

    cluster.cut_power();
    // As after an earlier reboot under another release. A mount would hide this file.
    std::fs::write(littered.path("t/secrets/kept"), "").unwrap();
    cluster.start("nomad");
    let file_system = |alloc: &Alloc| {
        alloc.await_lines("t", 2);
        shell(&format!("stat -f -c %T {}", alloc.path("t/secrets/consul_token").display()))
    };
    assert_eq!(file_system(&usual), "tmpfs");
    until(|| cluster.consul.token(&old).is_none());
    assert_ne!(file_system(&littered), "tmpfs");
    assert_says(&littered.await_event("t", "written to disk"), "nomad alloc stop");
    let (is_well, findings) = cluster.keeper(&["doctor"]);
    assert!(
        !is_well && findings.contains(&littered.id[..8]) && !findings.contains(&usual.id[..8]),
        "{findings}"
    );

    ["usual", "littered"].iter().for_each(|job| cluster.stop_job(job));
    cluster.await_clean();
    // Nomad removes our mount like its own.
    until(|| {
        let _ = cluster.try_nomad("GET", &format!("client/allocation/{}/gc", usual.id), Json::Null);
        !usual.path("").exists()
    });
    shell("umount --lazy /run/c/nomad/alloc");
}

e2e!(a_failed_start_leaves_nothing_and_is_tried_again_only_if_that_can_help);
fn a_failed_start_leaves_nothing_and_is_tried_again_only_if_that_can_help(setup: Setup) {
    let cluster = setup.start();
    let again = "restart {\nattempts = 100\ndelay = \"1s\"\ninterval = \"1h\"\n}";
    let refused = cluster.run("refused", &[Task::listener("t").consul("auth_method = \"nope\"")]);
    refused.failure("t");
    until_eq(
        || shell(&format!("find /sys/fs/cgroup -name '{}.t*' 2>/dev/null || true", refused.id)),
        String::new(),
    );

    let in_the_way = "template {\ndestination = \"local/app\"\ndata = \"x\"\n}";
    let task = Task::listener("t")
        .with(in_the_way)
        .consul("file {\ndestination = \"local/app/conf\"\ndata = \"\"\n}");
    let impossible = cluster.run_group("impossible", again, &[task]);
    let failure = impossible.failure("t");
    assert!(failure.contains("local/app") && !failure.contains("no Consul token"), "{failure}");
    assert_eq!(impossible.state("t")["Restarts"], 0);

    let limit = |files: &str| shell(&format!("prlimit --pid {} --nofile={files}:", cluster.daemon_pid()));
    limit("3");
    let short = cluster.run_group("short", again, &[Task::listener("t")]);
    watch(
        || short.events_of("t", "Driver Failure").concat(),
        |failure| failure.contains("Too many open files"),
    );
    limit("1024");
    short.await_lines("t", 1);
}

e2e!(a_secret_in_the_environment_stays_out_of_nomads_database, v1_7_7, v1_11_3);
fn a_secret_in_the_environment_stays_out_of_nomads_database(setup: Setup) {
    let cluster = setup.start();
    // The job is in that database too, so it must not spell the secret out.
    let template = "template {\ndestination = \"secrets/env\"\nenv = true\ndata = \"PASSWORD={{ toUpper `swordfish` }}\"\n}";
    let alloc = cluster.run("secret", &[Task::listener("t").with(template)]);
    alloc.await_state("t", "running");
    assert_eq!(alloc.sh("t", "echo $PASSWORD"), "SWORDFISH");

    cluster.stop("nomad", "INT");
    let database = std::fs::read(cluster.path("nomad/client/state.db")).unwrap();
    let database = String::from_utf8_lossy(&database);
    assert!(database.contains(&format!("{}/t/", alloc.id)), "the task's handle is not there");
    assert!(!database.contains("SWORDFISH"));
}
