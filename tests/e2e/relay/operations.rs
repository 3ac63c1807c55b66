//! Nomad's tokens in `status`, `rotate`, `sweep`, `doctor` and the metrics.

use std::collections::BTreeSet;
use std::process::Command;

use super::fixtures::*;
use crate::support::*;

const OWNERS: [&str; 2] = ["t", "service:web"];
const ADVICE: &str = "ttl = \"8760h\"";

e2e_spread!(operators_see_and_manage_relayed_tokens, v1_11_3, v1_7_7, v1_9_7);
fn operators_see_and_manage_relayed_tokens(setup: Setup) {
    let cluster = setup.relay("logout_delay = \"0s\"\nmetrics_address = \"localhost:9464\"").start_relayed();
    let alloc = cluster.launch(&job("web", &[group("g", "", &[watcher("web")])]));
    until_eq(|| cluster.consul.instances("web"), 1);
    status_lists_them(&alloc);
    rotate_replaces_them_but_spares_the_first(&alloc);
    the_metrics_count_them(&alloc);
    sweep_finds_only_those_of_an_ended_allocation(&alloc);
    a_short_jwt_is_reported_once(&cluster);
}

fn status_lists_them(alloc: &Alloc) {
    let (_, table) = alloc.cluster.keeper(&["status"]);
    for owner in OWNERS {
        let entry = watch(|| alloc.status(owner), |entry| entry["state"] == "ok");
        assert!(entry["relayed"] == true && entry["job"] == "web", "{entry}");
        let days = entry["jwt_expires_in_seconds"].as_u64().unwrap() / 86_400;
        assert!((364..=365).contains(&days), "{entry}");
        let meta = alloc.cluster.consul.login_meta(&alloc.live_token(owner));
        let fields = ["kept_by", "alloc_id", "namespace", "job", "task"].map(|name| string(&meta[name]));
        assert_eq!(fields, ["nomad-driver-keeper", &alloc.id, "default", "web", owner]);
        assert_says(&table, owner);
    }
    assert_eq!(alloc.live_token("t"), alloc.token("t"), "Nomad gets the real first token");
}

fn rotate_replaces_them_but_spares_the_first(alloc: &Alloc) {
    let consul = &alloc.cluster.consul;
    let live = || OWNERS.map(|owner| alloc.live_token(owner));
    let rotate = |args: &[&str]| {
        let (is_done, said) = alloc.cluster.keeper(&[&["rotate", &alloc.id[..8]], args].concat());
        assert!(is_done, "{said}");
        live()
    };
    let first = live();
    let second = rotate(&[]);
    assert!(second[0] != first[0] && second[1] != first[1]);
    let third = rotate(&["service:web"]);
    assert!(third[0] == second[0] && third[1] != second[1]);
    until(|| consul.token(&second[1]).is_none());
    assert_eq!(consul.owner(&third[1]), "service:web");
    assert!(first.iter().all(|token| consul.token(token).is_some()));
}

fn the_metrics_count_them(alloc: &Alloc) {
    let page = http().get("http://127.0.0.1:9464/metrics").send().unwrap().text().unwrap();
    for fragment in ["rotations_total{reason=\"requested\"} 3", "task=\"service:web\"", "jwt_expir"] {
        assert_says(&page, fragment);
    }
    assert!(!page.contains(&alloc.live_token("t")));
    let output = feed(Command::new(peer(&["promtool"])).args(["check", "metrics"]), page.as_bytes());
    assert!(output.status.success(), "{}", text(&output));
}

fn sweep_finds_only_those_of_an_ended_allocation(running: &Alloc) {
    let (cluster, consul) = (running.cluster, &running.cluster.consul);
    let tokens = || BTreeSet::from_iter(consul.login_tokens());
    let in_use = tokens();
    let ended = cluster.launch(&job("ended", &[group("g", "", &[watcher("ended")])]));
    let orphans = &tokens() - &in_use;
    assert_eq!(orphans.len(), 2);
    // A restore revives the tokens that were logged out since the snapshot.
    let snapshot = consul.save_snapshot();
    cluster.stop_job("ended");
    ended.await_state("t", "dead");
    until_eq(tokens, in_use.clone());
    consul.restore_snapshot(&snapshot);

    let sweep = |args: &[&str]| {
        let mut command = cluster.cli("nomad-driver-keeper");
        let outcome: Json =
            serde_json::from_str(&run(command.args(["sweep", "--min-age=0s", "--json"]).args(args))).unwrap();
        BTreeSet::from_iter(items(&outcome["tokens"]).map(|token| string(&token["accessor"])))
    };
    until_eq(|| sweep(&[]), orphans.clone());
    assert_eq!(sweep(&["--yes"]), orphans);
    assert_eq!(tokens(), in_use);
}

fn a_short_jwt_is_reported_once(cluster: &Cluster) {
    let warnings = || cluster.log().lines().filter(|line| line.replace('\\', "").contains(ADVICE)).count();
    let (is_well, findings) = cluster.keeper(&["doctor"]);
    assert!(is_well && warnings() == 0, "{findings}");

    let task = idle().config("network_mode = \"none\"");
    let task = task.identity("name = \"consul_default\"\naud = [\"consul.io\"]\nttl = \"1h\"");
    let allocs = cluster.run_many("short", 2, task);
    until(|| warnings() > 0);
    assert!(allocs[0].status("t")["jwt_expires_in_seconds"].as_u64().unwrap() <= 3600);
    assert!(cluster.keeper(&["rotate", &allocs[0].id]).0);
    let (is_well, findings) = cluster.keeper(&["doctor"]);
    assert!(!is_well && findings.contains("8760h"), "{findings}");
    assert_eq!(warnings(), 1);
}
