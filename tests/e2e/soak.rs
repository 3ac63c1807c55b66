//! Upgrades, crashes, outages, revocations and job churn, mixed at random. `scripts/soak` runs it for longer.

use std::time::Instant;

use crate::support::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

e2e!(nothing_is_lost_misreported_or_leaked, v1_7_7, v1_11_3);
fn nothing_is_lost_misreported_or_leaked(setup: Setup) {
    let (seconds, seed) = (setting("KEEPER_SOAK_SECONDS", 30), setting("KEEPER_SOAK_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = setup.driver_logs().start();
    let steady = cluster.run_many("steady", 20, Task::signalled("t").jwt_ttl("1h"));
    steady.iter().for_each(|alloc| _ = alloc.await_state("t", "running"));
    let mut revocations = vec![0; steady.len()];
    // The deleted token of each task that has yet to hear of its successor.
    let mut awaited = vec![None::<String>; steady.len()];
    let has_heard = |alloc: &Alloc, old: &str| {
        let token = alloc.token("t");
        token != old && alloc.lines("t").last() == Some(&format!("hup env= file={token}"))
    };

    let (began, mut rounds, mut passers) = (Instant::now(), 0, Vec::new());
    while began.elapsed().as_secs() < seconds {
        rounds += 1;
        let victim = random.usize(..steady.len());
        awaited[victim].iter().for_each(|old| until(|| has_heard(&steady[victim], old)));
        let old = steady[victim].token("t");
        cluster.consul.revoke(&old);
        (awaited[victim], revocations[victim]) = (Some(old), revocations[victim] + 1);

        passers.push(cluster.run(&format!("passer{rounds}"), &[Task::listener("t").jwt_ttl("1h")]));
        // Nomad itself fails an allocation that reaches the client just as the plugin is killed.
        until(|| passers[rounds - 1].path("").exists());
        if let Some(done) = passers.len().checked_sub(3) {
            passers[done].await_lines("t", 1);
            cluster.stop_job(&format!("passer{}", done + 1));
        }
        match random.u8(..6) {
            0 => cluster.switch_release(),
            1 => {
                // Nomad gives a task one recovery and one second start, so it gets to finish those first.
                passers.iter().rev().take(2).for_each(|alloc| _ = alloc.await_state("t", "running"));
                until(|| steady.iter().all(|alloc| alloc.runs_commands("t")));
                cluster.kill_plugin();
            }
            5 => cluster.kill_daemon(),
            2 => {
                let daemon = cluster.freeze_daemon();
                cluster.stop("consul", "KILL");
                kill("CONT", daemon);
                cluster.start("consul");
            }
            fault => {
                cluster.stop("nomad", if fault == 3 { "INT" } else { "KILL" });
                cluster.start("nomad");
            }
        }
    }

    for (alloc, old) in steady.iter().zip(&awaited) {
        old.iter().for_each(|old| until(|| has_heard(alloc, old)));
    }
    let starts = |alloc: &Alloc| alloc.log("t", "stdout").matches("start ").count();
    let lost =
        steady.iter().filter(|alloc| starts(alloc) != 1 || alloc.state("t")["State"] != "running").count()
            + passers.iter().filter(|alloc| alloc.state("t")["Failed"] == true).count();
    let wrong: usize =
        steady.iter().zip(&revocations).map(|(alloc, due)| alloc.notices("t").abs_diff(*due)).sum();
    items(&cluster.nomad("GET", "jobs", Json::Null)).for_each(|job| cluster.stop_job(&string(&job["ID"])));
    watch(|| cluster.status()["tokens"].clone(), |tokens| *tokens == json!([]));
    let leaked = cluster.consul.our_tokens().len();
    println!(
        "seed {seed}, {rounds} rounds: {lost} lost tasks, {wrong} wrong notices, {leaked} leaked tokens"
    );
    assert_eq!((lost, wrong, leaked), (0, 0, 0));
}
