//! Logs that the driver collects.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::support::*;

e2e!(the_driver_rotates_logs_as_nomad_does);
fn the_driver_rotates_logs_as_nomad_does(setup: Setup) {
    let cluster = setup.driver_logs().start();
    let task = |name, files| {
        let script =
            "echo first; until test -e local/go; do sleep 0.1; done; seq 800000; echo oops >&2; sleep 999";
        Task::script(name, script)
            .anonymous()
            .config(&format!("logs {{\nmax_files = {files}\nmax_file_size = 1\n}}"))
    };
    let alloc = cluster
        .run("talks", &[task("all", 10), task("few", 2), task("mute", 2).with("logs { disabled = true }")]);
    ["all", "few"].iter().for_each(|task| _ = alloc.await_state(task, "running"));
    alloc.await_state("mute", "running");
    assert!(!alloc.path("alloc/logs/mute.stdout.0").exists());
    assert_eq!(processes(|line| line.ends_with(" logmon")), [0; 0]);

    let mut follower = cluster.cli("nomad");
    let mut follower = follower
        .args(["alloc", "logs", "-f", "-stdout", &alloc.id, "all"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "first");
    alloc.sh("all", "touch local/go");
    assert!(lines.take(800_000).eq((1..=800_000).map(|n| n.to_string())));
    follower.kill().and_then(|()| follower.wait()).unwrap();

    // Only now, as Nomad stops following a log when a file beside it vanishes.
    alloc.sh("few", "touch local/go");
    until_eq(|| alloc.log("few", "stderr"), "oops\n".into());
    until_eq(
        || shell(&format!("cd {}; echo few.stdout.*", alloc.path("alloc/logs").display())),
        "few.stdout.4 few.stdout.5".into(),
    );
}

e2e_spread!(changing_who_collects_loses_no_output, v1_7_7, v1_11_3);
fn changing_who_collects_loses_no_output(setup: Setup) {
    let cluster = setup.start();
    let script = "n=$(cat local/n 2>/dev/null || echo 0); trap 'echo $n > local/n; exit' INT; \
        while :; do echo $((n += 1)); sleep 0.1 & wait; done";
    let mut allocs = Vec::new();
    for (round, collector) in ["driver", "nomad"].into_iter().enumerate() {
        allocs.push(cluster.run(&format!("round{round}"), &[Task::script("t", script).anonymous()]));
        allocs[round].await_state("t", "running");
        cluster.stop("nomad", "INT");
        cluster.setup().plugin(&format!("log_collection = {collector:?}"));
        cluster.start("nomad");
        for alloc in &allocs {
            until(|| alloc.runs_commands("t"));
            alloc.await_lines("t", alloc.lines("t").len() + 3);
            alloc.restart("t");
            alloc.await_lines("t", alloc.lines("t").len() + 3);
            watch(|| alloc.lines("t"), |lines| (1..).zip(lines).all(|(n, line)| *line == n.to_string()));
        }
    }
}
