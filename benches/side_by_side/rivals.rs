//! What both drivers do. Side 0 is `raw_exec` with Nomad's login, and side 1 is keeper with its own.

use std::time::Duration;

use crate::measure::{self, *};
use crate::support::*;
use crate::{DRIVER_LOGS, clear, configure};

const COLLECTORS: [(&str, &str); 2] = [("Nomad's logs", ""), ("driver logs", DRIVER_LOGS)];

fn on(side: usize, task: Task) -> Task {
    if side == 0 { task.driver("raw_exec").consul_default().jwt_ttl("1h") } else { task.jwt_ttl("1h") }
}

fn sleeper(side: usize) -> Task {
    on(side, Task::program("t", "/bin/sleep", &["9999"]))
}

fn executors() -> Vec<u32> {
    processes(|line| line.contains("nomad executor "))
}

pub fn memory(cluster: &Cluster) {
    // Both sides give back what a burst of starts has freed, after a while.
    let launch_fifty = |side| {
        launch(cluster, 50, sleeper(side));
        std::thread::sleep(Duration::from_secs(12));
    };
    for (logs, option) in COLLECTORS {
        configure(cluster, option, "");
        let theirs = [(); 2].map(|()| {
            launch_fifty(0);
            let logmons = processes(|line| line.ends_with(" logmon") && !option.is_empty());
            measure::memory(&[executors(), logmons].concat())
        });
        clear(cluster);
        let plugin = keeper(cluster);
        let before = measure::memory(&plugin);
        let ours = [(); 2].map(|()| {
            launch_fifty(1);
            measure::memory(&[&plugin[..], &supervisors()].concat()) - before
        });
        clear(cluster);
        compare(&format!("Memory a task, {logs}, the first 50"), "MiB", [theirs[0] / 50.0, ours[0] / 50.0]);
        let each_more = |[first, both]: [f64; 2]| (both - first) / 50.0;
        compare(&format!("Memory a task, {logs}, the next 50"), "MiB", [theirs, ours].map(each_more));
    }
}

pub fn start(cluster: &Cluster) {
    time_starts(cluster, "Nomad's logs", "", sleeper(1));
    let with_driver_logs = |setting: &str| {
        time_starts(cluster, &format!("driver logs{setting}"), DRIVER_LOGS, sleeper(1));
        let bare = format!("{DRIVER_LOGS}\nsandbox = false");
        time_starts(
            cluster,
            &format!("driver logs{setting}, no sandbox, no login"),
            &bare,
            sleeper(1).anonymous(),
        );
    };
    with_driver_logs("");

    // The client syncs its database some 15 times for each task, one task after the other.
    let database = cluster.path("nomad/client");
    let move_database = |script: String| {
        cluster.stop("nomad", "INT");
        shell(&script);
    };
    move_database(format!("cp -a {database} /run/client && mount --bind /run/client {database}"));
    with_driver_logs(", Nomad's database in memory");
    move_database(format!("umount {database} && cp -a /run/client/. {database}"));
    cluster.start("nomad");
}

fn time_starts(cluster: &Cluster, setting: &str, options: &str, ours: Task) {
    configure(cluster, options, "");
    for (count, rounds) in [(1, 15), (50, 5)] {
        let times = alternate(rounds, |side| {
            let launched = launch(cluster, count, if side == 0 { sleeper(0) } else { ours.clone() });
            cluster.stop_job(&launched.job);
            launched.allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "dead"));
            until(|| processes(|line| line.ends_with(" logmon")).is_empty());
            launched.millis
        });
        compare(&format!("Received to Started, {count} at once, {setting}"), "ms", times);
    }
    clear(cluster);
}

pub fn logs(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    for (megabytes, length, lines) in [(30, 40, 1), (300, 40, 100), (300, 4000, 1), (300, 100_000, 1)] {
        let writes = megabytes * 1_000_000 / (length * lines);
        let script = |sink: &str| {
            // A virtual machine's first touch of a page costs more than any collector, hence `warm`.
            format!(
                "head -c 600M /dev/zero > local/warm; rm local/warm; began=$(date +%s%N); \
                 perl -e '$b = (0 x {} . chr 10) x {lines}; syswrite STDOUT, $b for 1 .. {writes}' {sink}; \
                 echo $(($(date +%s%N) - began)) >&2; exec sleep 9999",
                length - 1
            )
        };
        let room = "logs {\nmax_files = 40\n}";
        let time = |side, sink: &str| {
            let task =
                on(side, Task::script("t", &script(sink))).with(room).with("resources { memory = 2000 }");
            let launched = launch_with(cluster, 1, 1000, if side == 0 { task } else { task.config(room) });
            let alloc = &launched.allocs[0];
            let nanos: f64 = until_some(|| alloc.log("t", "stderr").trim().parse().ok());
            until_eq(
                || shell(&format!("cat {}.* | wc -c", alloc.path("alloc/logs/t.stdout").display())),
                if sink.is_empty() { format!("{megabytes}000000") } else { "0".into() },
            );
            clear(cluster);
            nanos / 1e6
        };
        let times = alternate(5, |side| time(side, ""));
        compare(
            &format!("Logging {megabytes} MB in lines of {length} bytes, {lines} to a write"),
            "ms",
            times,
        );
        let direct = median(Vec::from_iter((0..3).map(|_| time(1, "| cat > /dev/null"))));
        state("The same into a pipe whose reader keeps nothing", &format!("{direct:.0} ms"));
    }
}

pub fn exec(cluster: &Cluster) {
    configure(cluster, "", "");
    let allocs = [0, 1].map(|side| launch(cluster, 1, sleeper(side)).allocs.remove(0));
    let through_cat = |side: usize, input: &[u8]| {
        millis(|| assert!(feed(allocs[side].exec("t").arg("/bin/cat"), input).stdout == input))
    };
    compare("`nomad alloc exec`, round trip", "ms", alternate(201, |side| through_cat(side, b"x")));
    let bulk = vec![b'x'; 50_000_000];
    compare("`nomad alloc exec`, 50 MB in and out", "ms", alternate(3, |side| through_cat(side, &bulk)));
}

pub fn stats(cluster: &Cluster) {
    configure(cluster, "", crate::STATISTICS);
    let shares = alternate(1, |side| {
        launch(cluster, 50, sleeper(side));
        let helpers = [executors(), supervisors(), keeper(cluster), vec![cluster.pid("nomad")]].concat();
        let share = cpu(&helpers, Duration::from_secs(20));
        clear(cluster);
        share
    });
    compare("CPU for statistics on 50 tasks, agent included", "%", shares);
}
