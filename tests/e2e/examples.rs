//! The demo, and every example in `plugin-spec/` and in the manual.

use std::fs;
use std::process::Command;

use crate::support::*;

e2e!(the_demo_runs_and_cleans_up);
fn the_demo_runs_and_cleans_up(_: Setup) {
    for flags in [&[][..], &["--docker"]] {
        let shown = run(Command::new(project("scripts/demo")).args(flags));
        let (tasks, relay) = shown.split_once("relay.nomad.hcl").unwrap();
        let count = |story: &str, fragments: [&str; 2]| fragments.map(|text| story.matches(text).count());
        assert_eq!(count(tasks, ["\nrereading /secrets/", "ago, revoked"]), [1, 1], "{shown}");
        assert_eq!(count(relay, ["\ngreeting: goodbye", "ago, revoked"]), [1, 2], "{shown}");
        assert_says(relay, "is critical. Restarts of its task: 0.");
        for story in [tasks, relay] {
            assert_says(story, "Consul holds no token of keeper's");
        }
        assert_eq!(shell("ls -d /run/keeper.* 2>/dev/null || true"), "");
        assert_eq!(processes(|line| line.contains("/run/keeper.") || line.contains("supervise")), [0; 0]);
    }
}

/// The HCL of the manual's code blocks and of the files in `plugin-spec/`, with no leading comment.
fn examples(first_word: &str) -> Vec<String> {
    let files = shell(&format!(
        "cd {}; ls $PWD/README.md $PWD/docs/*.md; find $PWD/plugin-spec -name '*.hcl'",
        project("")
    ));
    let mut all = Vec::new();
    for file in files.lines() {
        let text = fs::read_to_string(file).unwrap().replace("busybox:1.37", "busybox:keeper");
        if file.ends_with(".md") {
            for rest in text.split("```hcl\n").skip(1) {
                all.push(rest.split("```").next().unwrap().to_owned());
            }
        } else {
            all.push(text);
        }
    }
    let kind = |hcl: &str| {
        let has_block = |start: &str| format!("\n{hcl}").contains(&format!("\n{start}"));
        let labelled =
            ["job", "group", "task", "plugin"].into_iter().find(|word| has_block(&format!("{word} \"")));
        labelled.or(has_block("consul {\n").then_some("consul"))
    };
    all.into_iter()
        .filter(|hcl| kind(hcl).unwrap_or_else(|| panic!("not checked:\n{hcl}")) == first_word)
        .collect()
}

/// Other tests run these jobs.
const RUN_WITH_REAL_PROGRAMS: [&str; 7] =
    ["traefik", "prometheus", "patroni", "lock", "lock-docker", "nginx", "report"];

e2e!(every_example_is_valid, v1_11_3);
fn every_example_is_valid(setup: Setup) {
    // The examples name programs that are not installed, so a script stands in for each.
    shell(
        "mkdir /run/bin && cd /run/bin && ln -s $CONSUL_BIN consul
        printf '#!/bin/sh\\nexec sleep 999\\n' | tee web > envoy && chmod 755 web envoy
        mount -t tmpfs -o mode=755 tmpfs /usr/local/sbin
        for name in consul patroni prometheus traefik; do cp web /usr/local/sbin/$name; done",
    );
    let cluster = setup
        .file("relay", "")
        // At trace level Nomad logs the value of each key that a template reads, `_keeper/token` too.
        .file("nomad.d/trace.hcl", "log_level = \"debug\"")
        .plugin("relay = true\nunveil_paths = [\"rx:/run/bin\"]")
        .file("nomad.env", &format!("PATH=/run/bin:{}", std::env::var("PATH").unwrap()))
        .start_with_docker();
    cluster.consul.bind("nomad-workloads", "${value.nomad_job_id}", "");
    let keys = cluster.consul.policy("keys", "key_prefix \"\" { policy = \"read\" }");
    cluster.consul.role("tasks", &keys);
    cluster.consul.bind_tasks_role("nomad-workloads");
    let in_group = |tasks| format!("group \"g\" {{\nnetwork {{\nport \"http\" {{}}\n}}\n{tasks}}}\n");
    let groups = examples("group").into_iter().chain(examples("task").into_iter().map(in_group));
    let jobs = Vec::from_iter(
        groups.enumerate().map(|(n, group)| job(&format!("j{n}"), &[group])).chain(examples("job")),
    );
    assert!(jobs.len() >= 6);
    for hcl in jobs {
        let hcl = hcl.replace("/usr/local/bin/", "/run/bin/");
        fs::write("/run/example.hcl", &hcl).unwrap();
        let (is_sound, findings) = cluster.keeper(&["doctor", "/run/example.hcl"]);
        assert!(is_sound, "{hcl}{findings}");
        if RUN_WITH_REAL_PROGRAMS.iter().any(|name| hcl.contains(&format!("\njob {name:?}"))) {
            continue;
        }
        // Nomad checks a driver's options only as it starts the task.
        let id = cluster.submit(&hcl);
        let alloc = cluster.allocs(&id, 1).remove(0);
        let placed = cluster.nomad("GET", &format!("allocation/{}", alloc.id), Json::Null);
        let tasks: Vec<_> = items(&placed["Job"]["TaskGroups"][0]["Tasks"]).collect();
        assert!(!tasks.is_empty(), "{placed}");
        for task in tasks {
            let name = string(&task["Name"]);
            let state = alloc.await_state(&name, "running");
            assert_eq!(state["Restarts"], 0, "{hcl}{state:#}");
            if items(&task["Identities"]).any(|identity| identity["Name"] == "consul") {
                let has_endpoint = hcl.contains("endpoint");
                let token = if has_endpoint { alloc.live_token(&name) } else { alloc.token(&name) };
                assert_eq!(cluster.consul.owner(&token), name, "{hcl}");
            }
        }
        cluster.stop_job(&id);
    }
    for block in examples("consul") {
        fs::write("/run/agent.hcl", block).unwrap();
        run(cluster.cli("nomad").args([
            "config",
            "validate",
            &cluster.path("nomad-server.d"),
            "/run/agent.hcl",
        ]));
    }
    // A stanza that wants the relay says so itself.
    cluster.await_clean();
    shell("rm /run/c/relay /run/c/nomad.d/relay.hcl");
    for stanza in examples("plugin") {
        let stanza = stanza.replace("/var/lib/nomad-driver-keeper", "/run/c/keeper");
        cluster.stop("nomad", "INT");
        cluster.setup().file(
            "nomad.d/keeper.hcl",
            &stanza.replacen("config {", "config {\nstate_dir = \"/run/c/keeper\"", 1),
        );
        cluster.start("nomad");
        assert!(!cluster.status().is_null(), "{stanza}");
    }
}

e2e!(nginx_follows_a_service_after_its_token_is_deleted);
fn nginx_follows_a_service_after_its_token_is_deleted(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    // What the official image has.
    shell(
        "cd /run/c/image && mkdir -p etc run var/lib/nginx var/log/nginx
        echo nobody:x:65534:65534::/: >etc/passwd && echo nogroup:x:65534: >etc/group",
    );
    cluster.script("image", &[&peer(&["nginx"])]);
    let hcl = fs::read_to_string(project("plugin-spec/jobs/nginx.nomad.hcl")).unwrap();
    let alloc = cluster.allocs(&cluster.submit(&hcl.replace("nginx:1.29", "nginx:keeper")), 1).remove(0);
    alloc.await_state("nginx", "running");
    let placed = cluster.nomad("GET", &format!("allocation/{}", alloc.id), Json::Null);
    let url = format!(
        "http://127.0.0.1:{}/v1/status/leader",
        placed["AllocatedResources"]["Shared"]["Ports"][0]["Value"]
    );
    let status = || http().get(&url).send().map(|reply| reply.status().as_u16()).ok();
    until_eq(status, Some(502));

    // Consul's own port stands in for the service.
    cluster.consul.delete_login_tokens();
    cluster.consul.must(
        "PUT",
        "agent/service/register",
        json!({"Name": "web", "Address": "127.0.0.1", "Port": 8500}),
    );
    until_eq(status, Some(200));
    alloc.assert_never_restarted("nginx");
}
