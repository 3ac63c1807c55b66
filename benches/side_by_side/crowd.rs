//! What only keeper does, with 50 tasks, 500 and 2,000.

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::measure::*;
use crate::support::*;
use crate::{DRIVER_LOGS, HTTPS, clear, configure};

const REQUESTS: &str = "keeper_consul_requests_total";
/// Long enough for the plugin to earn back the requests that one revocation costs.
const QUIET: Duration = Duration::from_secs(120);

/// Prints the time of each SIGHUP.
fn stopwatch() -> Task {
    let script = "trap 'echo $EPOCHREALTIME' HUP; trap exit INT; while :; do sleep 9999 & wait $!; done";
    Task::program("t", "/bin/bash", &["-c", script]).on_hup("").jwt_ttl("1h")
}

/// Deletes these tasks' tokens, one straight after the other, and gives the milliseconds until each is signalled.
fn revoke<'a>(cluster: &Cluster, allocs: impl IntoIterator<Item = &'a Alloc<'a>>) -> Vec<f64> {
    let deletions = Vec::from_iter(allocs.into_iter().map(|alloc| {
        let accessor = string(&cluster.consul.token(&alloc.token("t")).unwrap()["AccessorID"]);
        let (heard, sent) = (alloc.lines("t").len(), SystemTime::now().duration_since(UNIX_EPOCH).unwrap());
        cluster.consul.delete_token(&accessor);
        (alloc, heard, sent.as_secs_f64())
    }));
    let delay = |(alloc, heard, sent): (&Alloc, usize, f64)| {
        (until_some(|| alloc.lines("t").get(heard)?.parse::<f64>().ok()) - sent) * 1e3
    };
    deletions.into_iter().map(delay).collect()
}

fn one_by_one(cluster: &Cluster, allocs: &[Alloc], step: usize) -> Vec<f64> {
    allocs.iter().step_by(step).flat_map(|alloc| revoke(cluster, [alloc])).collect()
}

fn spread(delays: Vec<f64>) -> String {
    let worst = delays.iter().copied().fold(0.0, f64::max);
    format!("median {:.0} ms, worst {worst:.0} ms", median(delays))
}

/// Meanwhile, other tokens are made and deleted five times a second.
fn amid_churn<T>(cluster: &Cluster, work: impl FnOnce() -> T) -> T {
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                cluster
                    .consul
                    .delete_token(&string(&cluster.consul.must("PUT", "acl/token", json!({}))["AccessorID"]));
                sleep(Duration::from_millis(200));
            }
        });
        (work(), is_over.store(true, Relaxed)).0
    })
}

/// The share of a core that all our processes take, and the requests a second, over two rounds of blocking queries.
fn load(cluster: &Cluster) -> String {
    let before = metric(REQUESTS).unwrap();
    let share = cpu(&[keeper(cluster), supervisors()].concat(), Duration::from_secs(124));
    format!("{share:.2} % of a core, {:.1} requests/s", (metric(REQUESTS).unwrap() - before) / 124.0)
}

fn connections(cluster: &Cluster) -> usize {
    connections_to_consul(cluster.daemon_pid())
}

pub fn fifty(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    let allocs = launch(cluster, 50, stopwatch()).allocs;
    state("Token deleted to task signalled, 50 tasks", &spread(one_by_one(cluster, &allocs, 1)));
}

pub fn five_hundred(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    let ours = keeper(cluster);
    let before = memory(&ours);
    let [_, allocs] = [50, 500].map(|count| {
        clear(cluster);
        let Launched { allocs, millis, .. } = launch(cluster, count, stopwatch());
        let each = (memory(&[ours.clone(), supervisors()].concat()) - before) / count as f64;
        state(
            &format!("Starting {count} tasks, for each"),
            &format!("{:.1} ms, {each:.3} MiB", millis / count as f64),
        );
        allocs
    });

    sleep(QUIET);
    let (idle, all, heap) = (load(cluster), memory(&ours), heap(&ours));
    state("500 idle tasks, plugin and daemon", &format!("{idle}, {all:.1} MiB, {heap:.1} of it heap"));
    let (mut delays, mut most) = (Vec::new(), 0);
    for alloc in allocs.iter().skip(99).step_by(200) {
        delays.extend(revoke(cluster, [alloc]));
        most = most.max(connections(cluster));
        sleep(QUIET);
    }
    state(
        "Token deleted to task signalled, 500 tasks, HTTP, quiet",
        &format!("{}, {most} connections", spread(delays)),
    );
    amid_churn(cluster, || {
        sleep(Duration::from_secs(20));
        state("500 idle tasks, HTTP, while other tokens churn", &load(cluster));
        state(
            "Token deleted to task signalled, 500 tasks, HTTP, churn",
            &spread(revoke(cluster, allocs.iter().step_by(20))),
        );
    });

    let daemon = cluster.daemon_pid();
    cluster.install(&std::env::var("KEEPER_BIN").unwrap());
    while fs::read_to_string(cluster.path("keeper/lock")).unwrap() == daemon.to_string() {
        sleep(Duration::from_millis(2));
    }
    let time = millis(|| until(|| metric(REQUESTS) >= Some(500.0)));
    state("Upgrade under 500 tasks, until all are watched", &format!("{time:.0} ms"));

    configure(cluster, &format!("{DRIVER_LOGS}\n{HTTPS}"), "");
    allocs.iter().step_by(50).for_each(|alloc| until(|| alloc.runs_commands("t")));
    amid_churn(cluster, || {
        sleep(Duration::from_secs(20));
        state(
            "500 idle tasks, HTTPS, while other tokens churn",
            &format!("{}, {} connections", load(cluster), connections(cluster)),
        );
        state(
            "Token deleted to task signalled, 500 tasks, HTTPS, churn",
            &spread(one_by_one(cluster, &allocs, 10)),
        );
    });

    configure(cluster, &format!("{DRIVER_LOGS}\n{HTTPS}"), crate::STATISTICS);
    sleep(Duration::from_secs(20));
    state("500 idle tasks, HTTPS, with statistics every second", &load(cluster));
}

pub fn two_thousand(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    let task = |number| {
        Task::program(&format!("t{number}"), "/bin/sleep", &["9999"])
            .jwt_ttl("24h")
            .with("logs { disabled = true }")
            // With the usual 64 MB, the node has room for 1,562.
            .with("resources {\ncpu = 10\nmemory = 32\n}")
    };
    for _ in 0..4 {
        launch_group(cluster, 50, 300, &Vec::from_iter((0..10).map(task)));
    }
    sleep(Duration::from_secs(20));
    state(
        "2,000 idle tokens, plugin and daemon",
        &format!("{}, {:.0} MiB", load(cluster), memory(&keeper(cluster))),
    );
}

pub fn short_lives(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    let (ours, daemon) = (keeper(cluster), cluster.daemon_pid());
    let after = |waves| {
        for _ in 0..waves {
            launch(cluster, 100, Task::program("t", "/bin/true", &[]).jwt_ttl("1h"));
            clear(cluster);
        }
        // Parked queries and idle connections run out.
        sleep(QUIET);
        let count = |what: &str| shell(&format!("find {what} -mindepth 1 | wc -l"));
        let (descriptors, files) = (count(&format!("/proc/{daemon}/fd")), count(&cluster.path("keeper")));
        let (all, heap) = (memory(&ours), heap(&ours));
        format!("{all:.1} MiB, {heap:.1} of it heap, {descriptors} descriptors, {files} entries in state_dir")
    };
    state("Plugin and daemon after 100 short tasks", &after(1));
    state("Plugin and daemon after 1,000", &after(9));
    state("Plugin and daemon after 3,000", &after(20));
}
