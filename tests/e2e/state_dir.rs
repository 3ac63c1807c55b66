//! A state directory that is full, read-only or deleted.

use std::fs;

use crate::support::*;

const STATE: &str = "/run/c/keeper";

fn metric(name: &str) -> String {
    let page = until_some(|| http().get("http://127.0.0.1:9464/metrics").send().ok()?.text().ok());
    page.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim().into()
}

struct Tasks<'a> {
    steady: Alloc<'a>,
    stopped: Alloc<'a>,
    batch: Alloc<'a>,
}

fn start(setup: Setup) -> Cluster {
    shell(&format!("mkdir -p {STATE} && mount -t tmpfs -o size=256k,mode=700 tmpfs {STATE}"));
    setup.plugin("metrics_address = \"127.0.0.1:9464\"").start()
}

fn run_tasks(cluster: &Cluster) -> Tasks<'_> {
    let batch =
        Task::script("t", "echo ran; until test -e local/go; do sleep 0.1; done; exit 42").jwt_ttl("1h");
    let tasks = Tasks {
        steady: cluster.run("steady", &[Task::listener("t").jwt_ttl("1h").consul("splay = \"0s\"")]),
        stopped: cluster.run("stopped", &[Task::listener("t").jwt_ttl("1h")]),
        batch: cluster.run("batch", &[batch]),
    };
    for alloc in [&tasks.steady, &tasks.stopped, &tasks.batch] {
        alloc.await_state("t", "running");
        alloc.await_lines("t", 1);
    }
    assert_eq!(metric("keeper_state_dir_ok"), "1");
    tasks
}

/// The fault is reported, an upgrade waits, and tokens, signals, stops and exit codes go on.
fn goes_on(cluster: &Cluster, Tasks { steady, stopped, batch }: &Tasks, fault: &str) {
    watch(|| cluster.keeper(&["status"]).1, |status| status.contains(fault));
    assert_eq!(metric("keeper_state_dir_ok"), "0");
    assert_says(&cluster.keeper(&["doctor"]).1, fault);
    let daemon = cluster.daemon_pid();
    shell(&format!(
        "cp {} /run/c/draft && mv /run/c/draft /run/c/plugins/nomad-driver-keeper",
        next_release()
    ));
    watch(
        || string(&cluster.status()["upgrade_refused"]),
        |refusal| refusal.contains("waits") && refusal.contains(fault),
    );

    let token = steady.revoke("t");
    assert_eq!(steady.await_lines("t", 2)[1], format!("start env={token} file={token}"));
    run(cluster.cli("nomad").args(["alloc", "signal", "-s", "SIGHUP", &steady.id]));
    until_eq(|| steady.notices("t"), 1);
    cluster.stop_job("stopped");
    assert_eq!(stopped.exit("t")["exit_code"], "0");
    fs::write(batch.path("t/local/go"), "").unwrap();
    assert_eq!((batch.exit("t")["exit_code"].clone(), batch.lines("t").len()), (json!("42"), 1));
    until_eq(|| cluster.consul.our_tokens().len(), 1);
    assert_eq!(cluster.daemon_pid(), daemon);
}

/// The upgrade goes ahead, and the next daemon finds the token that was made meanwhile.
fn catches_up(cluster: &Cluster, steady: &Alloc) {
    let before = (steady.token("t"), steady.pid("t"));
    until_eq(|| cluster.status()["version"].clone(), json!(NEXT_VERSION));
    let accessor = cluster.consul.token(&before.0).unwrap()["AccessorID"].clone();
    assert_eq!(steady.status("t")["accessor"], accessor);
    assert_eq!(metric("keeper_state_dir_ok"), "1");
    until(|| steady.runs_commands("t"));
    assert_eq!((steady.token("t"), steady.pid("t")), before);
    cluster.stop_job("steady");
    until_eq(|| cluster.consul.our_tokens(), vec![]);
}

e2e!(a_full_state_dir_loses_nothing);
fn a_full_state_dir_loses_nothing(setup: Setup) {
    let cluster = start(setup);
    let tasks = run_tasks(&cluster);
    // The records have second names, so that removing one makes no room.
    shell(&format!(
        "cd {STATE}; mkdir filler; cp -al tokens filler; find tasks -name '*.json' | while read f; do ln $f filler/$RANDOM$RANDOM; done
        cat /dev/zero > filler/zeros 2>/dev/null || true"
    ));
    goes_on(&cluster, &tasks, "cannot be written");
    assert_eq!(metric("keeper_unstored_records"), "1");
    shell(&format!("rm -r {STATE}/filler"));
    catches_up(&cluster, &tasks.steady);
}

e2e!(a_read_only_state_dir_loses_nothing);
fn a_read_only_state_dir_loses_nothing(setup: Setup) {
    let cluster = start(setup);
    let tasks = run_tasks(&cluster);
    shell(&format!("mount --bind -o ro {STATE} {STATE}"));
    goes_on(&cluster, &tasks, "cannot be written");
    shell(&format!("mount -o remount,bind,rw {STATE}"));
    catches_up(&cluster, &tasks.steady);
}

e2e!(a_deleted_state_dir_loses_nothing);
fn a_deleted_state_dir_loses_nothing(setup: Setup) {
    let cluster = start(setup);
    let tasks = run_tasks(&cluster);
    let daemon = cluster.freeze_daemon();
    shell(&format!("find {STATE} -mindepth 1 -delete"));
    kill("CONT", daemon);
    goes_on(&cluster, &tasks, "was deleted under");
    tasks.steady.restart("t");
    catches_up(&cluster, &tasks.steady);
}
