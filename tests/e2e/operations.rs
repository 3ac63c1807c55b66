//! `status`, `rotate`, `sweep` and the metrics.

use std::collections::BTreeSet;
use std::process::Command;

use crate::support::*;

e2e!(status_and_rotate_serve_a_full_node);
fn status_and_rotate_serve_a_full_node(setup: Setup) {
    let cluster = setup
        .plugin("log_collection = \"driver\"\nmetrics_address = \"localhost:9464\"")
        .file("nomad.d/trace.hcl", "")
        .start();
    let tasks = Vec::from_iter((0..10).map(|n| {
        Task::script(&format!("t{n}"), "exec sleep 999").jwt_ttl("1h").consul("change_mode = \"noop\"")
    }));
    let allocs = cluster.allocs(&cluster.submit(&job("full", &[group("g", "count = 50", &tasks)])), 50);
    for alloc in &allocs {
        alloc.await_state("t9", "running");
    }
    cluster.consul.bind(cluster.method_without_rules(json!("1h")), "any", "");
    let odd = cluster.run("odd\"\\job", &[Task::listener("t").consul("auth_method = \"bare\"")]);
    odd.await_state("t", "running");
    until_eq(|| items(&cluster.status()["tokens"]).filter(|token| token["state"] == "ok").count(), 501);

    let alloc = &allocs[0];
    let old = alloc.token("t3");
    let (is_done, said) = cluster.keeper(&["rotate", &alloc.id[..8].to_uppercase(), "t3"]);
    let accessor = string(&cluster.consul.token(&alloc.token("t3")).unwrap()["AccessorID"]);
    assert!(is_done && said.contains(&accessor) && alloc.token("t3") != old, "{said}");
    assert_says(&cluster.keeper(&["rotate", &alloc.id, "t33"]).1, "these do: t0, t1");

    let (_, table) = cluster.keeper(&["status"]);
    assert!(table.lines().count() == 504 && table.lines().all(|line| line.len() <= 120), "{table}");
    let row = table.lines().find(|line| line.contains(&accessor[..8])).unwrap();
    assert!(row.contains("ago, requested") && row.contains("1 logout"), "{row}");
    assert!(!table.contains(&alloc.token("t3")[..8]));
    let outsider = format!(
        "cp {KEEPER} /run/k; setpriv --reuid nobody /run/k status --state-dir /run/c/keeper 2>&1 || true"
    );
    assert_says(&shell(&outsider), "run this as the Nomad agent's user");

    cluster.run("refused", &[Task::listener("t").consul("auth_method = \"nope\"")]).failure("t");
    let page = http().get("http://127.0.0.1:9464/metrics").send().unwrap().text().unwrap();
    for line in [
        "login_failures_total{cause=\"auth_method\"} 1",
        "rotations_total{reason=\"requested\"} 1",
        "odd\\\"\\\\job",
    ] {
        assert_says(&page, line);
    }
    let promtool = |args: &[&str], input: &str| {
        let output = feed(Command::new(peer(&["promtool"])).args(args), input.as_bytes());
        assert!(output.status.success(), "{}", text(&output));
    };
    promtool(&["check", "metrics"], &page);
    let rules = project("plugin-spec/alerts.yml");
    promtool(&["check", "rules", &rules], "");
    for metric in shell(&format!("grep -o 'keeper_[a-z_]*' {rules}")).lines() {
        // Only the relay's tokens have this one, and its tests look for it.
        if metric == "keeper_jwt_expires_in_seconds" {
            continue;
        }
        assert_says(&page, &format!("\n{metric}"));
    }

    // The dashboard's queries are checked as recording rules.
    let dashboard = std::fs::read_to_string(project("plugin-spec/dashboard.json")).unwrap();
    let panels = &serde_json::from_str::<Json>(&dashboard).unwrap()["panels"];
    let queries = Vec::from_iter(items(panels).map(|panel| {
        let query = string(&panel["targets"][0]["expr"]).replace("$__rate_interval", "1m");
        json!({"record": format!("panel:{}", panel["id"]), "expr": query})
    }));
    std::fs::write("/run/panels.yml", json!({"groups": [{"name": "g", "rules": queries}]}).to_string())
        .unwrap();
    promtool(&["check", "rules", "/run/panels.yml"], "");
    let manual = std::fs::read_to_string(project("docs/operations.md")).unwrap();
    for metric in shell("grep -o 'keeper_[a-z_]*' /run/panels.yml").lines() {
        assert_says(&manual, &format!("| `{metric}` |"));
    }
}

e2e!(sweep_finds_exactly_the_tokens_of_a_destroyed_node);
fn sweep_finds_exactly_the_tokens_of_a_destroyed_node(setup: Setup) {
    let cluster = setup
        .file("nomad-acls", "")
        .file("nomad-server.d/quick.hcl", "server { heartbeat_grace = \"8s\" }")
        .start();
    let consul = &cluster.consul;
    let doomed = cluster.run_many("doomed", 3, Task::signalled("t").jwt_ttl("1h"));
    let node = string(&cluster.node()["ID"]);
    let orphans = BTreeSet::from_iter(consul.our_tokens());
    for alloc in &doomed {
        alloc.await_state("t", "running");
    }
    cluster.stop("nomad", "KILL");
    kill("KILL", cluster.daemon_pid());
    for alloc in &doomed {
        kill("KILL", alloc.supervisor("t"));
    }
    shell("cd /run/c; grep -o '/run/c/nomad/[^ ]*' /proc/mounts | xargs umount; rm -rf nomad keeper");
    cluster.start("nomad");
    until_eq(|| cluster.nomad("GET", &format!("node/{node}"), Json::Null)["Status"].clone(), json!("down"));
    cluster.stop_job("doomed");
    let live = cluster.run("live", &[Task::signalled("t").consul_default().jwt_ttl("1h")]);
    live.await_state("t", "running");
    // Nomad may have replaced the lost allocations before their job was stopped.
    until(|| {
        let placed = cluster.nomad("GET", "job/doomed/allocations", Json::Null);
        items(&placed).all(|alloc| !["pending", "running"].contains(&&*string(&alloc["ClientStatus"])))
    });
    until_eq(|| consul.our_tokens().len(), orphans.len() + 1);
    let description = consul.get(&format!("acl/token/{}", orphans.first().unwrap()))["Description"].clone();
    consul.must("PUT", "acl/token", json!({"Description": description}));
    let all = items(&consul.get("acl/tokens")).count();

    let sweep = |args: &[&str]| {
        let mut command = cluster.cli("nomad-driver-keeper");
        command.arg("sweep").args(args);
        command
    };
    let listed = |args: &[&str]| {
        let outcome: Json = serde_json::from_str(&run(sweep(args).arg("--json"))).unwrap();
        BTreeSet::from_iter(items(&outcome["tokens"]).map(|token| string(&token["accessor"])))
    };
    until_eq(|| listed(&["--min-age=0s"]), orphans.clone());
    // A node that Nomad does not know could be another cluster's.
    cluster.nomad("POST", &format!("node/{node}/purge"), Json::Null);
    watch(
        || run(&mut sweep(&["--min-age=0s", "--yes"])),
        |said| said.contains(&format!("add --node {node}")),
    );
    let at_once = ["--min-age=0s", "--node", &node[..8]];
    assert_eq!((listed(&at_once), listed(&["--node", &node])), (orphans.clone(), BTreeSet::new()));

    let rules = "namespace \"default\" { policy = \"read\" }\nnode { policy = \"read\" }";
    cluster.nomad("POST", "acl/policy/narrow", json!({"Name": "narrow", "Rules": rules}));
    let narrow = cluster.nomad("POST", "acl/token", json!({"Type": "client", "Policies": ["narrow"]}));
    for (name, value, fix) in [
        ("NOMAD_TOKEN", &*string(&narrow["SecretID"]), "every namespace"),
        ("NOMAD_ADDR", "127.0.0.1:9", "cannot reach Nomad"),
    ] {
        let output = sweep(&at_once).arg("--yes").env(name, value).output().unwrap();
        assert!(!output.status.success() && text(&output).contains(fix), "{}", text(&output));
    }
    assert_eq!(items(&consul.get("acl/tokens")).count(), all);

    // A 404 that leaves the token in place is a failure.
    let proxy = Proxy::start();
    let delete_by_proxy = || sweep(&at_once).arg("--yes").env("CONSUL_HTTP_ADDR", "127.0.0.1:8600").output();
    proxy.handle(|request| match &*request.method {
        "DELETE" => Reply::new(404, "404 page not found"),
        _ => request.forward(),
    });
    let refused = delete_by_proxy().unwrap();
    assert!(!refused.status.success());
    assert_says(&text(&refused), "Deleted 0 of 3");

    // One token goes between the list and its deletion, which newer Consul answers with a 404.
    let gone = orphans.first().unwrap().clone();
    proxy.handle(move |request| {
        let reply = request.forward();
        if request.is(&gone) { Reply::new(404, "Cannot find token to delete") } else { reply }
    });
    let deleted = delete_by_proxy().unwrap();
    assert_says(&text(&deleted), "Deleted 3 of 3");
    assert!(deleted.status.success());
    assert_eq!(
        (items(&consul.get("acl/tokens")).count(), consul.owner(&live.token("t"))),
        (all - 3, "t".into())
    );
}
