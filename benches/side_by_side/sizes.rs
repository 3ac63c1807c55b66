//! The smallest node, and the largest jobs that the limits allow.

use std::thread::sleep;
use std::time::Duration;

use crate::measure::*;
use crate::support::*;
use crate::{DRIVER_LOGS, clear, configure};

const MOST_ENTRIES: usize = 64;

pub fn all(cluster: &Cluster) {
    configure(cluster, "relay = true", "consul { address = \"unix:///run/c/keeper/relay/http.sock\" }");
    sleep(Duration::from_secs(5));
    state("An idle node with the relay, plugin and daemon", &format!("{:.1} MiB", memory(&keeper(cluster))));
    many_served_tasks(cluster);
    many_files(cluster);
}

fn many_served_tasks(cluster: &Cluster) {
    configure(cluster, "", "");
    let names = Vec::from_iter((0..MOST_ENTRIES).map(|number| format!("t{number}")));
    let sleeper = |name: &String| {
        Task::program(name, "/bin/sleep", &["9999"])
            .driver("raw_exec")
            .jwt_ttl("1h")
            .with("logs { disabled = true }")
    };
    let constant = "template {\ndata = \"A=b\"\ndestination = \"secrets/consul.env\"\nenv = true\n}";
    let without = Vec::from_iter(names.iter().map(|name| sleeper(name).with(constant)));
    let mut with = Vec::from_iter(names.iter().map(|name| sleeper(name).served("env = true")));
    with.push(Task::companion(&Vec::from_iter(names.iter().map(String::as_str))));
    let times = alternate(3, |side| {
        let time = launch_group(cluster, 1, 300, [&without, &with][side]).millis;
        clear(cluster);
        time
    });
    compare("Received to Started, 64 tasks, without keeper and with a companion", "ms", times);
}

fn many_files(cluster: &Cluster) {
    // Other options bring a new daemon, whose peak is then this task's.
    configure(cluster, DRIVER_LOGS, "");
    let data = "x".repeat(256 * 1024 - "{{token}}".len()) + "{{token}}";
    let files = (0..MOST_ENTRIES)
        .map(|number| format!("file {{\ndestination = \"local/{number}\"\ndata = {data:?}\n}}\n"));
    let task = Task::listener("t").jwt_ttl("1h").on_hup(&files.collect::<String>());
    let alloc = launch_with(cluster, 1, 300, task).allocs.remove(0);
    alloc.revoke("t");
    alloc.await_lines("t", 2);
    let [plugin, daemon] = [cluster.plugin_pid(), cluster.daemon_pid()].map(peak_memory);
    state(
        "A task with 64 files of 256 KiB, at the peak",
        &format!("daemon {daemon:.0} MiB, plugin {plugin:.0} MiB"),
    );
}
