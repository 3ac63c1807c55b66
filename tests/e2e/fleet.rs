//! The commands for many nodes and jobs: `setup`, `validate`, `rotate --job` and `doctor --cluster`.

use std::fs;

use crate::relay::fixtures::*;
use crate::support::*;

/// Runs `setup`, and gives the agents the blocks that it prints.
fn set_up(cluster: &Cluster, flags: &[&str]) -> String {
    let (succeeded, shown) = cluster.keeper(&[&["setup"], flags].concat());
    assert!(succeeded, "{shown}");
    cluster.add_printed_blocks(&shown);
    assert_says(&cluster.keeper(&["validate", &cluster.path("nomad.d")]).1, "the plugin takes these options");
    for agent in ["nomad", "nomad-server"] {
        cluster.stop(agent, "INT");
    }
    cluster.start("nomad");
    shown
}

fn keeps_a_docker_job(cluster: &Cluster, home: &Consul) {
    let alloc = cluster.launch(&job("shop", &[group("g", "", &[watcher("shop")])]));
    until_eq(|| alloc.read("t/local/peers"), "1".into());
    until_eq(|| cluster.consul.instances("shop"), 1);
    assert_says(
        &cluster.keeper(&["doctor", "--cluster"]).1,
        "it keeps every token that Nomad has logged in for",
    );
    home.delete_login_tokens();
    until_eq(|| home.login_tokens().len(), 2);
    alloc.assert_never_restarted("t");
    cluster.stop_job("shop");
    until_eq(|| home.login_tokens(), vec![]);
    cluster.await_no_trace();
}

/// What `setup` leaves to the operator: the key that the job's template reads.
fn grant_greeting(consul: &Consul) {
    consul.role("nomad-default-shop-t", &consul.policy("app", "key_prefix \"app/\" { policy = \"read\" }"));
}

e2e!(setup_leads_from_an_empty_consul_to_a_kept_docker_job, v1_11_3);
fn setup_leads_from_an_empty_consul_to_a_kept_docker_job(setup: Setup) {
    let cluster = setup.with_docker().empty();
    let consul = &cluster.consul;
    for agent in ["consul", "nomad"] {
        cluster.start(agent);
    }
    let everything = || {
        ["auth-methods", "binding-rules", "policies", "roles", "tokens"]
            .map(|kind| consul.get(&format!("acl/{kind}")))
    };
    let empty = everything();
    assert_says(&cluster.keeper(&["setup", "--dry-run"]).1, "Would create auth method \"nomad-workloads\"");
    assert_eq!(everything(), empty);

    let first = set_up(&cluster, &[]);
    let (made, second) = (everything(), cluster.keeper(&["setup"]).1);
    assert_eq!(everything(), made);
    assert!(
        !second.contains("Created") && second.split_once('#').unwrap().1 == first.split_once('#').unwrap().1
    );
    grant_greeting(consul);
    consul.set_greeting("hello");
    keeps_a_docker_job(&cluster, consul);

    // A namespace needs a role of its own, and the event has the command for that.
    cluster.nomad("POST", "namespace", json!({"Name": "team"}));
    fs::write("/run/odd.hcl", job("an.odd", &[group("g", "", &[Task::listener("t")])])).unwrap();
    let run_in_team = |state: &str| {
        run(cluster.cli("nomad").args(["job", "run", "-detach", "-namespace=team", "/run/odd.hcl"]));
        let find = || cluster.nomad("GET", "job/an.odd/allocations?namespace=team", Json::Null)[0].clone();
        let alloc = watch(find, |alloc| alloc["ClientStatus"] == state);
        run(cluster.cli("nomad").args(["job", "stop", "-detach", "-purge", "-namespace=team", "an.odd"]));
        until(|| {
            cluster.nomad("PUT", "system/gc", Json::Null);
            cluster.nomad("GET", "allocations?namespace=team", Json::Null) == json!([])
        });
        alloc["TaskStates"].to_string()
    };
    let events = run_in_team("failed");
    let command =
        format!("consul acl{}", events.split_once("`consul acl").unwrap().1.split_once('`').unwrap().0);
    run(cluster.cli("sh").args(["-c", &command]));
    run_in_team("running");

    assert_says(&cluster.keeper(&["setup", "--max-token-ttl", "12h"]).1, "Updated auth method");
    assert_eq!(consul.get("acl/auth-method/nomad-workloads")["MaxTokenTTL"], "12h0m0s");
    assert_says(&cluster.keeper(&["setup", "--max-token-ttl", "12h"]).1, "Found auth method");
    let (succeeded, shown) = cluster.keeper(&["setup", "--jwks-url", "http://127.0.0.1:9/keys"]);
    assert!(!succeeded && shown.contains("cannot fetch Nomad's keys"), "{shown}");

    let method = cluster.method_without_rules(Json::Null);
    let rules = consul.get("acl/binding-rules");
    assert_says(&cluster.keeper(&["setup", "--auth-method", method]).1, "its binding rules are left alone");
    assert_eq!(consul.get("acl/binding-rules"), rules);
}

e2e!(setup_uses_the_primary_where_tokens_are_not_replicated, v1_11_3);
fn setup_uses_the_primary_where_tokens_are_not_replicated(setup: Setup) {
    let cluster = setup.with_docker().start_as_secondary(false);
    let primary = cluster.consul_at("127.0.0.2");
    let (succeeded, shown) = cluster.keeper(&["setup"]);
    assert!(!succeeded && shown.contains("add --primary-address"), "{shown}");
    grant_greeting(&primary);
    cluster.consul.set_greeting("hello");
    set_up(&cluster, &["--primary-address", "127.0.0.2"]);
    until_eq(|| items(&cluster.consul.get("acl/roles")).count(), 2);
    keeps_a_docker_job(&cluster, &primary);
}

#[test]
fn validate_names_the_option_that_would_stop_the_agent() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("other.hcl"), "client { options { \"old.syntax\" = 1, } }").unwrap();
    let validate = |name: &str, content: &str| {
        let file = dir.path().join(name);
        fs::write(&file, content).unwrap();
        let output =
            feed(std::process::Command::new(KEEPER).env_clear().arg("validate").arg(dir.path()), b"");
        fs::remove_file(file).unwrap();
        (output.status.success(), text(&output))
    };
    let with = |options: &str| {
        validate("keeper.hcl", &format!("plugin \"nomad-driver-keeper\" {{\nconfig {{\n{options}\n}}\n}}\n"))
    };
    assert!(with("relay = \"true\"\nconsul {\naddress = \"localhost\"\n}").0);
    assert!(validate("keeper.hcl", "plugin \"nomad-driver-keeper\" {}\n").0);
    for ((succeeded, shown), fragment) in [
        (with("realy = true"), "there is no option \"realy\""),
        (with("logout_delay = \"soon\""), "logout_delay: \"soon\" is not a duration"),
        (with("consul {\nca_file = \"/nowhere.pem\"\n}"), "/nowhere.pem"),
        (with("relay = "), "cannot parse"),
        (validate("a.json", r#"{"plugin": [{"nomad-driver-keeper": {"config": {"sandbx": 1}}}]}"#), "sandbx"),
        (validate("a.hcl", ""), "have no plugin"),
    ] {
        assert!(!succeeded && shown.contains(fragment), "{shown}");
    }
}

e2e!(rotate_takes_one_allocation_after_the_other);
fn rotate_takes_one_allocation_after_the_other(setup: Setup) {
    let cluster = setup.start();
    let web = cluster.run_many("web", 3, Task::signalled("t"));
    let other = cluster.run("other", &[Task::signalled("t")]);
    let all = Vec::from_iter(web.iter().chain([&other]));
    all.iter().for_each(|alloc| _ = alloc.await_lines("t", 1));
    let rotations = || Vec::from_iter(all.iter().map(|alloc| alloc.status("t")["rotations"].clone()));

    assert!(cluster.keeper(&["rotate", "--job", "web", "--interval", "0s"]).0);
    assert_eq!(rotations(), [1, 1, 1, 0]);
    assert!(cluster.keeper(&["rotate", "--all", "--interval", "0s"]).0);
    assert_eq!(rotations(), [2, 2, 2, 1]);
    assert_says(&cluster.keeper(&["rotate", "--job", "we"]).1, "has no kept token on this node");

    for rule in items(&cluster.consul.get("acl/binding-rules")) {
        cluster.consul.must("DELETE", &format!("acl/binding-rule/{}", string(&rule["ID"])), Json::Null);
    }
    let (succeeded, shown) = cluster.keeper(&["rotate", "--all"]);
    assert!(!succeeded && shown.contains("left 3 more allocations as they are"), "{shown}");
    assert_eq!(all.iter().filter(|alloc| alloc.status("t")["state"] == "ok").count(), 3);
}

/// Each client has its own Consul agent, as Nomad removes from an agent the services that it does not know.
fn start_client(cluster: &Cluster, name: &str, address: &str, plugin: Option<&str>) {
    let (client, agent) = (format!("nomad-client-{name}"), format!("consul-{name}"));
    let token = &cluster.consul.root_token;
    let mut config = format!("consul {{\naddress = \"{address}:8500\"\ntoken = {token:?}\n}}\n");
    if let Some(binary) = plugin {
        let state_dir = cluster.path(&format!("keeper-{name}"));
        run(std::process::Command::new(binary)
            .args(["install", "--state-dir", &state_dir, "--plugin-dir"])
            .arg(cluster.path(&format!("{client}.plugins"))));
        config += &format!(
            "plugin \"nomad-driver-keeper\" {{\nconfig {{\nstate_dir = {state_dir:?}\nlog_collection = \"driver\"\n\
             consul {{ address = {address:?} }}\n}}\n}}"
        );
    }
    cluster
        .setup()
        .file(&format!("{agent}.address"), address)
        .file(
            &format!("{agent}.d/client.hcl"),
            "server = false\nbootstrap = false\nretry_join = [\"127.0.0.1\"]",
        )
        .file(&format!("{client}.address"), address)
        .file(&format!("{client}.d/more.hcl"), &config);
    cluster.start(&agent);
    cluster.start(&client);
}

e2e!(doctor_finds_each_planted_fault_of_a_cluster_and_no_other, v1_11_3);
fn doctor_finds_each_planted_fault_of_a_cluster_and_no_other(setup: Setup) {
    let cluster = setup
        .file("nomad-acls", "")
        .driver_logs()
        .plugin("log_collection = \"driver\"\nrelay = true")
        .start();
    let consul = &cluster.consul;
    start_client(&cluster, "old", "127.0.0.2", Some(&last_release()));
    start_client(&cluster, "bare", "127.0.0.3", None);
    let native = |name: &str, ttl: &str| {
        let identity =
            format!("identity {{\nname = \"consul_default\"\naud = [\"consul.io\"]\nttl = {ttl:?}\n}}");
        Task::script(name, "exec sleep 999").anonymous().driver("raw_exec").with("consul {}").with(&identity)
    };
    // The first node has the relay, but Nomad's `consul` block does not point at it.
    let on_first = "constraint {\nattribute = \"${attr.driver.keeper.relay}\"\nvalue = \"true\"\n}";
    let run_on_first = |name, task| cluster.run_group(name, on_first, &[task]);
    let sound = run_on_first(
        "sound",
        native("b", "8760h").with("template {\ndata = \"x\"\ndestination = \"local/x\"\n}"),
    );
    let kept = run_on_first("kept", Task::listener("a").on_hup("service { name = \"a\" }"));
    let dead = run_on_first("dead", native("c", "8760h"));
    let short = run_on_first("short", native("d", "1h"));
    for (alloc, task) in [(&sound, "b"), (&kept, "a"), (&dead, "c"), (&short, "d")] {
        alloc.await_state(task, "running");
        until_eq(
            || cluster.nomad("GET", &format!("allocation/{}", alloc.id), Json::Null)["ClientStatus"].clone(),
            json!("running"),
        );
    }
    until_eq(|| consul.instances("a"), 1);
    consul.revoke(&dead.token("c"));
    // A node of its own, so that no agent removes the entries. Only the first is on a host of this Nomad's.
    let orphan = "_nomad-task-00000000-0000-4000-8000-000000000001-group-g-old-";
    for (node, address) in [("ours", "127.0.0.1"), ("foreign", "127.0.0.9")] {
        let entry = json!({"Node": node, "Address": address, "Service": {"ID": orphan, "Service": "old"}});
        consul.must("PUT", "catalog/register", entry);
    }

    let examine = |variables: &[(&str, &str)]| {
        let mut doctor = cluster.cli("nomad-driver-keeper");
        let output =
            feed(doctor.args(["doctor", "--cluster", "--json"]).envs(variables.iter().copied()), b"");
        let findings: Json =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(&output)));
        Vec::from_iter(items(&findings).filter(|one| one["verdict"] != "ok").map(|one| {
            let found = Vec::from_iter(items(&one["items"]).map(string));
            (format!("{} {}", string(&one["verdict"]), string(&one["subject"])), found)
        }))
    };
    // Sound jobs, on both nodes with keeper. Each one costs `doctor` one request.
    let (mut jobs, mut findings) = (0, Vec::new());
    for total in [scaled(10, 250), scaled(40, 1000)] {
        for number in jobs..total {
            let task =
                Task::program("t", "/bin/sleep", &["9999"]).jwt_ttl("1h").with("logs { disabled = true }");
            cluster.submit(&job(
                &format!("sound-{number}"),
                &[group(
                    "g",
                    "spread { attribute = \"${node.unique.id}\" }\nephemeral_disk { size = 101 }",
                    &[task],
                )],
            ));
        }
        jobs = total;
        let running = || {
            let allocs = cluster.nomad("GET", "allocations?task_states=false", Json::Null);
            items(&allocs).filter(|alloc| alloc["ClientStatus"] == "running").count()
        };
        until_eq(running, jobs + 4);
        let requests = || cluster.log().matches("request complete: method=GET").count();
        let (before, began) = (requests(), std::time::Instant::now());
        findings = examine(&[]);
        let (time, sent) = (began.elapsed(), watch(|| requests() - before, |sent| *sent >= jobs));
        println!("{jobs} jobs: {sent} requests to Nomad, {time:?}");
        assert!(sent <= jobs + 12, "{sent}");
    }
    let subjects = Vec::from_iter(findings.iter().map(|(subject, found)| (&**subject, found.len())));
    let expected = [
        ("fail dead tokens", 1),
        ("fail tokens that bypass the relay", 2),
        ("fail orphaned services", 1),
        ("fail jobs at risk", 1),
        ("fail jobs that the relay cannot keep", 1),
        ("fail nodes without keeper", 1),
        ("fail nodes without the relay", 1),
        ("fail nodes with an old keeper", 1),
    ];
    assert_eq!(subjects, expected, "{findings:#?}");
    assert_eq!(findings[0].1, [format!("default/dead {:.8}/c", dead.id)]);
    let bypassing = [format!("default/short {:.8}/d", short.id), format!("default/sound {:.8}/b", sound.id)];
    assert_eq!(findings[1].1, bypassing);
    assert_eq!(findings[2].1, [format!("{orphan} on ours")]);
    assert_says(&findings[3].1[0], "default/kept, group g: task \"a\" has keeper services, but no check");
    assert_says(&findings[4].1[0], "default/short, group g: its JWTs last under 30 days");
    assert_says(&findings[5].1[0], "nomad-client-bare");
    assert_says(&findings[7].1[0], "nomad-client-old: 0.1.0");

    // `sweep` removes the same orphan, unless its token might not see every allocation.
    let rules = "namespace \"*\" { policy = \"read\" }\nnode { policy = \"read\" }";
    cluster.nomad("POST", "acl/policy/read", json!({"Name": "read", "Rules": rules}));
    let reader = cluster.nomad("POST", "acl/token", json!({"Type": "client", "Policies": ["read"]}));
    let mut sweep = cluster.cli("nomad-driver-keeper");
    let shown = run(sweep.args(["sweep", "--yes"]).env("NOMAD_TOKEN", string(&reader["SecretID"])));
    assert_says(&shown, "Spared 2 services");
    assert_says(&cluster.keeper(&["sweep"]).1, "Add --yes to remove them");
    assert_eq!(consul.instances("old"), 2);
    assert_says(&cluster.keeper(&["sweep", "--yes"]).1, "Removed 1 of 1");
    assert_eq!(
        (consul.get("catalog/service/old")[0]["Node"].clone(), consul.instances("old")),
        (json!("foreign"), 1)
    );
    assert_eq!(consul.instances("a"), 1);

    let weak = examine(&[("NOMAD_TOKEN", ""), ("CONSUL_HTTP_TOKEN", "")]);
    let subjects = Vec::from_iter(weak.iter().map(|(subject, _)| &**subject));
    assert!(subjects.iter().all(|subject| subject.starts_with("skip")), "{weak:#?}");
    for subject in ["skip nodes", "skip tokens", "skip services"] {
        assert!(subjects.contains(&subject), "{weak:#?}");
    }
}

e2e!(sweep_removes_the_service_that_a_dead_token_has_left, v1_7_7);
fn sweep_removes_the_service_that_a_dead_token_has_left(setup: Setup) {
    let cluster = setup.start();
    let service = "service {\nname = \"s\"\nidentity {\naud = [\"consul.io\"]\nttl = \"1h\"\n}\n}";
    let alloc = cluster.run_group("j", service, &[Task::listener("t").anonymous()]);
    until_eq(|| cluster.consul.instances("s"), 1);
    assert_says(&cluster.keeper(&["sweep", "--yes", "--min-age=0s"]).1, "Found no token");
    cluster.consul.delete_login_tokens();
    cluster.stop_job("j");
    alloc.await_state("t", "dead");
    cluster.stop("nomad", "INT");

    // No more than the manual asks for.
    let rules =
        "acl = \"write\"\nnode_prefix \"\" { policy = \"read\" }\nservice_prefix \"\" { policy = \"write\" }";
    cluster.consul.policy("sweeper", rules);
    let token = cluster.consul.must("PUT", "acl/token", json!({"Policies": [{"Name": "sweeper"}]}));
    let sweep = |args: &[&str]| {
        let mut sweep = cluster.cli("nomad-driver-keeper");
        sweep.env("NOMAD_ADDR", "127.0.0.1:4656").env("CONSUL_HTTP_TOKEN", string(&token["SecretID"]));
        run(sweep.arg("sweep").args(args))
    };
    sweep(&["--yes"]);
    assert_eq!(cluster.consul.instances("s"), 1, "an allocation that has just ended is spared");
    assert_says(&sweep(&["--yes", "--min-age=0s"]), "Removed 1 of 1");
    assert_eq!((cluster.consul.instances("s"), cluster.consul.get("agent/services")), (0, json!({})));
}
