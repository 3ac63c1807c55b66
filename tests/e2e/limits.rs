//! Limits, statistics and clean-up, on this machine's cgroups and on version 2 in a virtual machine.

use std::process::Command;

use crate::support::*;

e2e!(limits_hold);
fn limits_hold(setup: Setup) {
    let cluster = setup
        .driver_logs()
        .file("nomad.d/stats.hcl", "telemetry { publish_allocation_metrics = true }")
        .empty();
    cluster.start("nomad");
    let task = |script, resources| {
        Task::script("t", script).anonymous().with(&format!("resources {{\n{resources}\n}}"))
    };
    let tasks = [
        // On an emulated core, these two must outweigh the busy one to finish in time.
        task("exec tail /dev/zero", "cpu = 10000\nmemory = 32"),
        task("kill -9 $$", "cpu = 10000\nmemory = 32"),
        task(
            "held=$(yes | head -c 12000000); echo up; while :; do :; done",
            "cpu = 500\nmemory = 10\nmemory_max = 100",
        ),
        task("grep Cpus_allowed_list /proc/self/status; exec sleep 999", "cores = 1"),
    ];
    let groups =
        Vec::from_iter(tasks.into_iter().enumerate().map(|(n, task)| group(&format!("g{n}"), "", &[task])));
    let [greedy, killed, busy, pinned] = &cluster.allocs(&cluster.submit(&job("limits", &groups)), 4)[..]
    else {
        panic!()
    };

    for (alloc, oom_killed) in [(greedy, "true"), (killed, "false")] {
        let exit = alloc.exit("t");
        assert_eq!((&exit["signal"], &exit["oom_killed"]), (&json!("9"), &json!(oom_killed)));
    }
    let cpus = pinned.await_lines("t", 1).remove(0);
    assert!(cpus.split('\t').nth(1).unwrap().parse::<u16>().is_ok(), "{cpus}");

    busy.await_lines("t", 1);
    let version = watch(|| cluster.attribute("cgroups"), |version| !version.is_empty());
    let files = match &*version {
        "v1" => [
            ("memory.limit_in_bytes", 100 << 20),
            ("memory.soft_limit_in_bytes", 10 << 20),
            ("cpu.shares", 500),
        ],
        _ => [("memory.max", 100 << 20), ("memory.low", 10 << 20), ("cpu.weight", 19)],
    };
    for (file, value) in files {
        assert_eq!(
            shell(&format!("cat $(find /sys/fs/cgroup -path '*{}*' -name {file})", busy.id)),
            value.to_string()
        );
    }
    let stats = || {
        cluster
            .try_nomad("GET", &format!("client/allocation/{}/stats", busy.id), Json::Null)
            .unwrap_or_default()
    };
    watch(
        || stats()["ResourceUsage"].clone(),
        |usage| {
            usage["MemoryStats"]["RSS"].as_u64() > Some(11_000_000)
                && usage["CpuStats"]["Percent"].as_f64() > Some(1.0)
        },
    );

    cluster.stop_job("limits");
    until_eq(|| shell("find /sys/fs/cgroup -type d -name '*.t*' 2>/dev/null || true"), String::new());
    println!("the limits hold on cgroup {version}");
}

/// Boots a kernel whose only work is the test above.
#[test]
fn limits_hold_on_cgroup_v2() {
    let (scratch, nomad, tests) =
        (tempfile::tempdir().unwrap(), peer(&["nomad"]), std::env::current_exe().unwrap());
    let test = format!(
        "{INSIDE}=1 KEEPER_BIN={KEEPER} NOMAD_BIN={nomad} CONSUL_BIN=/none/consul {} limits::limits_hold::default --exact --nocapture",
        tests.display()
    );
    let mut boot = Command::new(project("scripts/virtual-machine"));
    boot.arg(scratch.path()).arg(test).args([KEEPER, &nomad, &project("scripts/cluster")]).arg(tests);
    let console = run(boot.args(["bash", "curl", "ip", "jq", "realpath", "ss"]));
    assert_says(&console, "the limits hold on cgroup v2");
    assert_says(&console, "1 passed");
}
