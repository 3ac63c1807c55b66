//! Upgrades, crashes, outages, revocations and job churn, mixed at random, under tasks of this driver and
//! Docker jobs that the relay serves. `scripts/soak` runs it for longer.

use std::time::Instant;

use crate::relay::fixtures::watcher;
use crate::support::*;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

e2e!(nothing_is_lost_misreported_or_leaked, v1_7_7, v1_11_3);
fn nothing_is_lost_misreported_or_leaked(setup: Setup) {
    let (seconds, seed) = (setting("KEEPER_SOAK_SECONDS", 30), setting("KEEPER_SOAK_SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed);
    let cluster = setup.relay("log_collection = \"driver\"").start_relayed();
    let run_relayed = |name: &str| cluster.launch(&job(name, &[group("g", "", &[watcher(name)])]));
    let relayed = ["relayed0", "relayed1", "relayed2"].map(run_relayed);
    let mut relayed_passers = Vec::new();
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

        // Nomad never repeats a login, so a first one must not meet a fault.
        relayed_passers.push(run_relayed(&format!("visitor{rounds}")));
        let chosen = random.usize(..relayed.len());
        let owner = if random.bool() { "t".into() } else { format!("service:relayed{chosen}") };
        cluster.consul.revoke(&relayed[chosen].live_token(&owner));
        let leaving = format!("visitor{}", rounds - 1);
        // Nomad never repeats a logout either, and only `sweep` ends the tokens of one that was lost.
        let await_logout = || {
            watch(
                || cluster.status(),
                |status| !status.is_null() && items(&status["tokens"]).all(|token| token["job"] != leaving),
            )
        };
        if rounds > 1 {
            cluster.consul.revoke(&relayed_passers[rounds - 2].live_token(&format!("service:{leaving}")));
            cluster.stop_job(&leaving);
        }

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
            5 => {
                await_logout();
                cluster.kill_daemon();
            }
            2 => {
                let daemon = cluster.freeze_daemon();
                cluster.stop("consul", "KILL");
                kill("CONT", daemon);
                cluster.start("consul");
            }
            fault => {
                await_logout();
                cluster.stop("nomad", if fault == 3 { "INT" } else { "KILL" });
                cluster.start("nomad");
            }
        }
    }

    for (alloc, old) in steady.iter().zip(&awaited) {
        old.iter().for_each(|old| until(|| has_heard(alloc, old)));
    }
    cluster.consul.set_greeting("after the soak");
    for (number, alloc) in relayed.iter().enumerate() {
        alloc.await_greeting("after the soak");
        until_eq(|| cluster.consul.instances(&format!("relayed{number}")), 1);
    }
    let starts = |alloc: &Alloc| alloc.log("t", "stdout").matches("start").count();
    let lost = steady
        .iter()
        .chain(&relayed)
        .filter(|alloc| starts(alloc) != 1 || alloc.state("t")["State"] != "running")
        .count()
        + passers.iter().chain(&relayed_passers).filter(|alloc| alloc.state("t")["Failed"] == true).count();
    let wrong: usize =
        steady.iter().zip(&revocations).map(|(alloc, due)| alloc.notices("t").abs_diff(*due)).sum();
    items(&cluster.nomad("GET", "jobs", Json::Null)).for_each(|job| cluster.stop_job(&string(&job["ID"])));
    watch(|| cluster.status()["tokens"].clone(), |tokens| *tokens == json!([]));
    let leaked = cluster.consul.login_tokens().len();
    println!(
        "seed {seed}, {rounds} rounds: {lost} lost tasks, {wrong} wrong notices, {leaked} leaked tokens"
    );
    assert_eq!((lost, wrong, leaked), (0, 0, 0));
    cluster.await_no_trace();
}
