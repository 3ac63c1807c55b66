//! What both drivers do. Side 0 is `raw_exec` with Nomad's login, and side 1 is keeper with its own.

use std::time::Duration;

use crate::measure::{self, *};
use crate::support::*;
use crate::{DRIVER_LOGS, clear, configure};

const COLLECTORS: [(&str, &str); 2] = [("Nomad's logs", ""), ("driver logs", DRIVER_LOGS)];

fn on(side: usize, task: Task) -> Task {
    if side == 0 { task.driver("raw_exec").consul_default().lasting() } else { task.lasting() }
}

fn sleeper(side: usize) -> Task {
    on(side, Task::program("t", "/bin/sleep", &["9999"]))
}

fn executors() -> Vec<u32> {
    processes(|line| line.contains("nomad executor "))
}

pub fn memory(cluster: &Cluster) {
    for (logs, option) in COLLECTORS {
        configure(cluster, option, "");
        launch(cluster, 50, sleeper(0));
        let logmons = processes(|line| line.ends_with(" logmon") && !option.is_empty());
        let theirs = measure::memory(&[executors(), logmons].concat());
        clear(cluster);
        let plugin = [cluster.plugin_pid()];
        let before = measure::memory(&plugin);
        launch(cluster, 50, sleeper(1));
        let ours = measure::memory(&[&plugin[..], &supervisors()].concat()) - before;
        clear(cluster);
        compare(&format!("Memory a task, {logs}"), "MiB", [theirs / 50.0, ours / 50.0]);
    }
}

pub fn start(cluster: &Cluster) {
    let floor = ("driver logs, no sandbox, no login", &*format!("{DRIVER_LOGS}\nsandbox = false"));
    for (logs, option) in COLLECTORS.into_iter().chain([floor]) {
        configure(cluster, option, "");
        let sleeper =
            |side| if side == 1 && logs == floor.0 { sleeper(side).anonymous() } else { sleeper(side) };
        for (count, rounds) in [(1, 15), (50, 5)] {
            let times = alternate(rounds, |side| {
                let launched = launch(cluster, count, sleeper(side));
                cluster.stop_job(&launched.job);
                launched.allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "dead"));
                until(|| processes(|line| line.ends_with(" logmon")).is_empty());
                launched.millis
            });
            compare(&format!("Received to Started, {count} at once, {logs}"), "ms", times);
        }
        clear(cluster);
    }
}

pub fn logs(cluster: &Cluster) {
    configure(cluster, DRIVER_LOGS, "");
    for (megabytes, length, block, how) in
        [(30, 40, 40, "one"), (300, 4000, 4000, "one"), (300, 40, 131_072, "many")]
    {
        // A virtual machine's first touch of a page costs more than the collector does, hence `warm`.
        let script = |sink: &str| {
            format!(
                "yes $(printf %0{}d 0) | head -c {megabytes}000000 > local/lines; sync local/lines; \
             cat local/lines local/lines > local/warm; rm local/warm; : > local/copy; \
             began=$(date +%s%N); dd if=local/lines ibs=128K obs={block} status=none {sink}; \
             echo $(($(date +%s%N) - began)) >&2; cat local/copy; rm local/*; exec sleep 9999",
                length - 1
            )
        };
        let room = "logs {\nmax_files = 40\n}";
        let time = |side, script: &str| {
            let task = on(side, Task::script("t", script)).with(room).with("resources { memory = 2000 }");
            let launched = launch_with(cluster, 1, 1000, if side == 0 { task } else { task.config(room) });
            let alloc = &launched.allocs[0];
            let nanos: f64 = until_some(|| alloc.log("t", "stderr").trim().parse().ok());
            until_eq(
                || shell(&format!("cat {}.* | wc -c", alloc.path("alloc/logs/t.stdout").display())),
                format!("{megabytes}000000"),
            );
            clear(cluster);
            nanos / 1e6
        };
        let times = alternate(5, |side| time(side, &script("")));
        compare(&format!("Logging {megabytes} MB in lines of {length} bytes, {how} to a write"), "ms", times);
        let direct = median(Vec::from_iter((0..3).map(|_| time(1, &script("of=local/copy")))));
        state("The same writes straight into a file", &format!("{direct:.0} ms"));
    }
}

pub fn exec(cluster: &Cluster) {
    configure(cluster, "", "");
    let allocs = [0, 1].map(|side| launch(cluster, 1, sleeper(side)).allocs.remove(0));
    let through_cat = |side: usize, input: &[u8]| {
        millis(|| assert!(feed(allocs[side].exec("t").arg("/bin/cat"), input).stdout == input))
    };
    compare("`nomad alloc exec`, round trip", "ms", alternate(31, |side| through_cat(side, b"x")));
    let bulk = vec![b'x'; 50_000_000];
    compare("`nomad alloc exec`, 50 MB in and out", "ms", alternate(3, |side| through_cat(side, &bulk)));
}

pub fn stats(cluster: &Cluster) {
    configure(cluster, "", crate::STATISTICS);
    let shares = alternate(1, |side| {
        launch(cluster, 50, sleeper(side));
        let helpers = [executors(), supervisors(), vec![cluster.plugin_pid(), cluster.pid("nomad")]].concat();
        let share = cpu(&helpers, Duration::from_secs(20));
        clear(cluster);
        share
    });
    compare("CPU for statistics on 50 tasks, agent included", "%", shares);
}
