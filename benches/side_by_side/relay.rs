//! What the relay costs a job, and how soon its key tells a container of a new token.

use std::thread::sleep;
use std::time::Duration;

use crate::measure::*;
use crate::support::*;
use crate::{clear, configure};

const THROUGH_RELAY: &str = "consul { address = \"unix:///run/c/keeper/relay/http.sock\" }";
const LASTING: &str = "aud = [\"consul.io\"]\nttl = \"8760h\"";
const ON_HUP: &str = "change_mode = \"signal\"\nchange_signal = \"SIGHUP\"";

pub fn all(cluster: &Cluster) {
    starts(cluster);
    notices(cluster);
}

/// Nomad logs in for it.
fn with_template(task: Task, data: &str, lines: &str) -> Task {
    task.identity(&format!("name = \"consul_default\"\n{LASTING}"))
        .with("consul {}")
        .with(&format!("template {{\ndata = {data:?}\ndestination = \"secrets/x\"\n{lines}\n}}"))
}

fn starts(cluster: &Cluster) {
    let task = Task::program("t", "/bin/sleep", &["9999"]).driver("raw_exec");
    let task = with_template(task, "{{ len (service \"consul\") }}", "")
        .with(&format!("service {{\nname = \"s\"\nidentity {{\n{LASTING}\n}}\n}}"));
    let times = alternate(5, |side| {
        configure(cluster, "relay = true", ["", THROUGH_RELAY][side]);
        let once = |_| {
            let launched = launch(cluster, 1, task.clone());
            cluster.stop_job(&launched.job);
            launched.allocs[0].await_state("t", "dead");
            launched.millis
        };
        let time = median((0..9).map(once).collect());
        clear(cluster);
        time
    });
    compare("Received to Started, a service and a template, without and with the relay", "ms", times);
}

fn notices(cluster: &Cluster) {
    configure(cluster, "relay = true", THROUGH_RELAY);
    let listener = || Task::listener("t").in_docker().jwt_ttl("1h");
    let quick = format!("{ON_HUP}\nsplay = \"0s\"\nwait {{\nmin = \"1ms\"\nmax = \"10ms\"\n}}");
    let allocs = [
        cluster.run("served", &[Task::companion(&["t"]), listener().served(ON_HUP)]),
        cluster.run("keyed", &[with_template(listener(), "{{ key \"_keeper/token\" }}", &quick)]),
    ];
    allocs.iter().for_each(|alloc| _ = alloc.await_lines("t", 1));
    let times = alternate(5, |side| {
        // Revocations in quick succession are replaced at a slower pace.
        sleep(Duration::from_secs(2));
        let alloc = &allocs[side];
        let (accessor, heard) = (string(&alloc.status("t")["accessor"]), alloc.notices("t"));
        millis(|| {
            cluster.consul.delete_token(&accessor);
            until(|| alloc.notices("t") > heard);
        })
    });
    compare("Token deleted to container signalled, by a companion and by `_keeper/token`", "ms", times);
}
