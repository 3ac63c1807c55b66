//! Limits, statistics and clean-up, on this machine's cgroups.

use std::fs;

use crate::support::*;

const SOFT_LIMIT: &str = "memory.soft_limit_in_bytes";

/// `None` if this kernel has no such file.
fn cgroup_file(alloc: &Alloc, name: &str) -> Option<String> {
    // Other tasks' cgroups may vanish during the search.
    let found =
        shell(&format!("find /sys/fs/cgroup -path '*{}*' -name {name} 2>/dev/null || true", alloc.id));
    found.lines().next().map(Into::into)
}

fn setting(alloc: &Alloc, name: &str) -> u64 {
    fs::read_to_string(cgroup_file(alloc, name).expect(name)).unwrap().trim().parse().unwrap()
}

e2e!(a_task_starts_where_the_kernel_refuses_a_soft_limit);
fn a_task_starts_where_the_kernel_refuses_a_soft_limit(setup: Setup) {
    let cluster = setup.driver_logs().empty();
    cluster.start("nomad");
    let task = Task::script("t", "echo up; exec sleep 999").anonymous();
    let alloc = cluster.run("soft", &[task.with("resources {\nmemory = 10\nmemory_max = 100\n}")]);
    alloc.await_state("t", "running");
    alloc.await_lines("t", 1);
    // Nomad keeps the cgroup for the next run. Where there is no such file, the kernel needs no help.
    if let Some(file) = cgroup_file(&alloc, SOFT_LIMIT) {
        shell(&format!("mount --bind /dev/full {file}"));
    }
    cluster.nomad("POST", &format!("client/allocation/{}/restart", alloc.id), json!({}));
    alloc.await_lines("t", 2);
}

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
        task("echo up; exec sleep 999", "cpu = 2000\nmemory = 512\nsecrets = 4"),
    ];
    let groups =
        Vec::from_iter(tasks.into_iter().enumerate().map(|(n, task)| group(&format!("g{n}"), "", &[task])));
    let [greedy, killed, busy, pinned, with_secrets] =
        &cluster.allocs(&cluster.submit(&job("limits", &groups)), 5)[..]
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
    with_secrets.await_lines("t", 1);
    if version == "v1" {
        assert_eq!(setting(busy, "memory.limit_in_bytes"), 100 << 20);
        assert_eq!(setting(busy, "cpu.shares"), 500);
        assert_eq!(setting(with_secrets, "memory.limit_in_bytes"), 512 << 20);
        if let Some(file) = cgroup_file(busy, SOFT_LIMIT) {
            let soft_limit = setting(busy, SOFT_LIMIT);
            // Newer kernels refuse a write to this file, or take it and ignore it.
            let _ = fs::write(file, (20 << 20).to_string());
            if setting(busy, SOFT_LIMIT) == 20 << 20 {
                assert_eq!(soft_limit, 10 << 20);
            }
        }
    } else {
        assert_eq!([busy, with_secrets].map(|alloc| setting(alloc, "cpu.weight")), [58, 170]);
        assert_eq!(setting(busy, "memory.max"), 100 << 20);
        assert_eq!(setting(busy, "memory.low"), 10 << 20);
        assert_eq!(setting(with_secrets, "memory.max"), 512 << 20);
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
