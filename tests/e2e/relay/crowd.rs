//! A full node, through everything that can happen to the relay.

use std::time::Instant;

use super::fixtures::*;
use crate::support::*;

/// A reboot stops the containers, which Nomad starts again only if it may.
fn crowd(name: &str, count: usize) -> String {
    let more = format!("count = {count}\nrestart {{\nattempts = 2\ndelay = \"1s\"\nmode = \"fail\"\n}}");
    job(name, &[group("g", &more, &[watcher("crowd").with("logs { disabled = true }")])])
}

/// Each allocation runs, has its service in the catalog, and follows a key.
#[track_caller]
fn await_well(cluster: &Cluster, allocs: &[Alloc], after: &str) {
    let began = Instant::now();
    cluster.consul.set_greeting(after);
    for alloc in allocs {
        alloc.await_state("t", "running");
        alloc.await_greeting(after);
    }
    until_eq(|| cluster.consul.get("agent/services").as_object().unwrap().len(), allocs.len());
    until_eq(|| cluster.consul.instances("crowd"), allocs.len());
    println!("{} allocations were well {:?} after {after}", allocs.len(), began.elapsed());
}

fn reboot(cluster: &Cluster) {
    cluster.cut_power();
    cluster.stop("consul", "KILL");
    cluster.stop("docker", "TERM");
    for agent in ["docker", "consul", "nomad"] {
        cluster.start(agent);
    }
}

e2e_spread!(no_allocation_fails_and_nothing_is_left, v1_7_7, v1_9_7, v1_11_3);
fn no_allocation_fails_and_nothing_is_left(setup: Setup) {
    let (waves, size) = (scaled(2, 9), scaled(4, 20));
    let cluster = setup
        .relay("")
        .file("nomad.d/trace.hcl", "")
        // Otherwise Nomad starts a process for each file that it renders, and a round takes minutes.
        .file("nomad.d/templates.hcl", "client {\ntemplate { disable_file_sandbox = true }\n}")
        // Each template holds a connection, as it does without the relay.
        .file("consul.d/limits.hcl", "limits { http_max_conns_per_client = 2000 }")
        .start_relayed();
    // A small machine takes minutes to start 200 containers at once.
    let mut allocs = Vec::new();
    for wave in 0..waves {
        allocs.extend(cluster.allocs(&cluster.submit(&crowd(&format!("wave{wave}"), size)), size));
        await_well(&cluster, &allocs, &format!("wave {wave}"));
    }

    // These log in while the daemon changes.
    cluster.submit(&crowd("late", size));
    for _ in 0..scaled(2, 6) {
        cluster.switch_release();
    }
    allocs.extend(cluster.allocs("late", size));
    await_well(&cluster, &allocs, "upgrades");

    // From here on, no token that Nomad holds works by itself.
    cluster.consul.delete_login_tokens();
    await_well(&cluster, &allocs, "the deletion of every token");
    until_eq(|| cluster.consul.our_tokens().len(), 2 * allocs.len());
    cluster.kill_daemon();
    await_well(&cluster, &allocs, "the daemon's death");
    for signal in ["INT", "KILL"] {
        cluster.restart_agent(signal);
        await_well(&cluster, &allocs, &format!("the agent's SIG{signal}"));
    }

    cluster.stop("consul", "KILL");
    until_eq(|| cluster.attribute("consul.reachable"), "false".into());
    cluster.restart_agent("INT");
    // Nomad runs a command only in a task that it has restored, which is after any login.
    for alloc in [&allocs[0], &allocs[waves * size]] {
        until(|| alloc.runs_commands("t"));
    }
    cluster.start("consul");
    await_well(&cluster, &allocs, "an outage with a restart of the agent");
    for alloc in &allocs {
        alloc.assert_never_restarted("t");
    }

    reboot(&cluster);
    for alloc in &allocs {
        let state = watch(|| alloc.state("t"), |state| state["Restarts"] != 0 || state["Failed"] == true);
        assert_eq!(state["Failed"], false, "{state:#}");
    }
    await_well(&cluster, &allocs, "a reboot");

    for job in items(&cluster.nomad("GET", "jobs", Json::Null)) {
        cluster.stop_job(&string(&job["ID"]));
    }
    for alloc in &allocs {
        assert_eq!(alloc.await_state("t", "dead")["Failed"], false);
    }
    cluster.await_no_trace();
}
