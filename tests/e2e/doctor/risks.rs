//! Jobs that start, and go wrong later: at a new token, at an expiry, or when they are stopped.

use std::fs;

use super::{Report, examine, run_printed};
use crate::support::*;

const LOOKUP: &str =
    "template {\ndata = \"{{ range service `consul` }}x{{ end }}\"\ndestination = \"local/x\"\n}";

fn of(more: &str, tasks: &[Task]) -> String {
    job("j", &[group("g", more, tasks)])
}

fn batch(tasks: &[Task]) -> String {
    let group = group("g", "", tasks).replace("update { max_parallel = 0 }", "");
    job("j", &["type = \"batch\"\n".into(), group])
}

fn kept() -> Task {
    Task::listener("t").jwt_ttl("1h")
}

fn native() -> Task {
    Task::listener("t").anonymous().driver("raw_exec")
}

/// `build` puts the printed lines where the advice says. The job that comes of it must pass, and run.
#[track_caller]
fn mend<'a>(cluster: &'a Cluster, says: &str, build: impl Fn(&str) -> String) -> Alloc<'a> {
    let report = examine(cluster, &build(""));
    assert_says(&report.failed, says);
    let mended = build(&report.lines_to_paste());
    assert_eq!(examine(cluster, &mended).failed, "", "{mended}");
    let name = format!("job \"j{}\"", items(&cluster.nomad("GET", "jobs", Json::Null)).count());
    let alloc = cluster.allocs(&cluster.submit(&mended.replacen("job \"j\"", &name, 1)), 1).remove(0);
    alloc.await_lines("t", 1);
    alloc
}

fn set_max_token_ttl(cluster: &Cluster) {
    let mut method = cluster.consul.get("acl/auth-method/nomad-workloads");
    method["MaxTokenTTL"] = json!("1h");
    cluster.consul.must("PUT", "acl/auth-method/nomad-workloads", method);
}

e2e!(a_restart_that_would_ignore_the_job_is_mended_as_printed);
fn a_restart_that_would_ignore_the_job_is_mended_as_printed(setup: Setup) {
    let cluster = setup.file("relay", "").plugin("relay = true").start();
    let script = "trap 'echo usr1; exit' USR1; echo up; while :; do sleep 1 & wait $!; done";
    let alloc = mend(&cluster, "and not its kill_signal", |lines| {
        let task = Task::script("t", script).jwt_ttl("1h").with("kill_signal = \"SIGUSR1\"");
        of("", &[task.consul(&format!("splay = \"0s\"\n{lines}"))])
    });
    alloc.revoke("t");
    assert_eq!(alloc.await_lines("t", 3), ["up", "usr1", "up"]);

    mend(&cluster, "before its kill_timeout", |lines| {
        of("", &[kept().with("kill_timeout = \"2m\"").consul(lines)])
    });
    let checked = "network {\nport \"http\" {}\n}\nshutdown_delay = \"1500ms\"\nservice {\nname = \"s\"\nport = \"http\"\n\
        check {\ntype = \"tcp\"\ninterval = \"9s\"\ntimeout = \"1s\"\n}\n}";
    mend(&cluster, "does not hold for keeper's services", |lines| {
        of(checked, &[kept().consul(&format!("service {{ name = \"t\" }}\n{lines}"))])
    });
    mend(&cluster, "Nomad's services stay registered", |lines| of(checked, &[kept().consul(lines)]));

    assert_eq!(examine(&cluster, &batch(&[kept()])).failed, "");
    set_max_token_ttl(&cluster);
    mend(&cluster, "begins again", |lines| batch(&[kept().consul(lines)]));
    mend(&cluster, "begins again", |lines| {
        batch(&[Task::companion(&["t"]).consul(lines), kept().driver("raw_exec").served("env = true")])
    });
    let dispatched = batch(&[kept()]).replacen('\n', "\nparameterized {}\n", 1);
    assert_eq!(examine(&cluster, &dispatched).failed, "");
}

e2e!(what_the_relay_cannot_keep_is_mended_as_printed);
fn what_the_relay_cannot_keep_is_mended_as_printed(setup: Setup) {
    let cluster = setup.relay("").start();
    let identity = |lines: &str| format!("name = \"consul_default\"\naud = [\"consul.io\"]\n{lines}");
    mend(&cluster, "under 30 days", |lines| {
        let ttl = if lines.is_empty() { "ttl = \"1h\"" } else { lines };
        of("", &[native().with("consul {}").identity(&identity(ttl))])
    });
    let exposed = native().with("consul {}").identity(&identity("ttl = \"8760h\"\nenv = true"));
    assert_says(&examine(&cluster, &of("", &[exposed])).failed, "Remove file and env");
    mend(&cluster, "Connect-native in host mode", |lines| {
        of(
            "network {\nport \"p\" {}\n}\nservice {\nname = \"s\"\nport = \"p\"\ntask = \"t\"\nconnect { native = true }\n}",
            &[native().with(lines)],
        )
    });
    let reader = "template {\ndata = \"{{ key `_keeper/token` }}\"\ndestination = \"secrets/token\"\n}";
    mend(&cluster, "Nomad does not log in for it", |lines| of("", &[native().with(reader).with(lines)]));

    set_max_token_ttl(&cluster);
    let alloc =
        mend(&cluster, "straight to Consul", |lines| of("", &[native().with("consul {}").with(lines)]));
    assert_says(&alloc.lines("t")[0], &format!("env={}", alloc.live_token("t")));

    // A token that may not plan learns the servers' identities only from a server.
    let rules =
        "namespace \"*\" { policy = \"read\" }\nnode { policy = \"read\" }\nagent { policy = \"read\" }";
    cluster.nomad("POST", "acl/policy/read", json!({"Name": "read", "Rules": rules}));
    let reader = cluster.nomad("POST", "acl/token", json!({"Type": "client", "Policies": ["read"]}));
    fs::write("/run/job.nomad.hcl", of("", &[native().with("consul {}")])).unwrap();
    let ask = |agent: &str| {
        let mut doctor = super::doctor(&cluster, &["/run/job.nomad.hcl"]);
        Report::of(doctor.env("NOMAD_TOKEN", string(&reader["SecretID"])).env("NOMAD_ADDR", agent))
    };
    assert_says(&ask("127.0.0.1:4646").skipped, "the identities that servers add to it are not known");
    assert_says(&ask("127.0.0.1:4656").failed, "straight to Consul");

    cluster.stop("nomad", "INT");
    cluster.setup().file("nomad.d/tls.hcl", "consul { ssl = true }");
    cluster.start("nomad");
    for report in
        [Report::of(&mut super::doctor(&cluster, &[])), Report::from_server(&cluster, "/run/job.nomad.hcl")]
    {
        assert_says(&report.failed, "Move ssl from Nomad's own consul block");
    }
}

/// Servers that give tasks and services identities, and a client with no relay.
fn with_identities(setup: Setup) -> Setup {
    let identity = |kind| format!("{kind}_identity {{\naud = [\"consul.io\"]\nttl = \"8760h\"\n}}\n");
    setup.file(
        "nomad-server.d/identities.hcl",
        &format!("consul {{\n{}{}}}", identity("task"), identity("service")),
    )
}

e2e!(what_only_the_relay_mends_is_named_on_a_client, v1_11_3);
fn what_only_the_relay_mends_is_named_on_a_client(setup: Setup) {
    let cluster = with_identities(setup).plugin("relay = true").start();
    let looking_up = of("", &[native().with("consul {}").with(LOOKUP)]);
    let served = kept().driver("raw_exec").served("env = true").with("service { name = \"s\" }");
    let registering = of("", &[Task::companion(&["t"]), served]);
    assert_says(&examine(&cluster, &looking_up).failed, "kills the task after 5 minutes");
    assert_says(&examine(&cluster, &registering).failed, "cannot register its service \"s\" again");

    let addresses = Report::of(&mut super::doctor(&cluster, &[])).lines_to_paste();
    cluster.stop("nomad", "INT");
    cluster.setup().file("nomad.d/relay.hcl", &format!("consul {{\n{addresses}\n}}"));
    cluster.start("nomad");
    for hcl in [looking_up, registering] {
        assert_eq!(examine(&cluster, &hcl).failed, "");
    }
}

e2e!(a_template_makes_an_older_nomad_log_in_too, v1_7_7, v1_9_7);
fn a_template_makes_an_older_nomad_log_in_too(setup: Setup) {
    let cluster = with_identities(setup).start();
    let method = cluster.method_without_rules(Json::Null);
    cluster.consul.bind(method, "any", "");
    let companion = |names| Task::companion(names).consul("auth_method = \"bare\"");
    let served = |name| kept().named(name).driver("raw_exec").served("env = true");
    let tasks = [companion(&["t"]), served("t")];
    let report = examine(&cluster, &job("roles", &[group("g", "", &tasks)]));
    assert_says(&report.failed, "Nomad logs in for each task with a template");
    assert_says(&cluster.run("roles", &tasks).failure("t"), "403");

    run_printed(&cluster, &report.lines_to_paste());
    cluster.nomad("DELETE", "job/roles?purge=true", Json::Null);
    until(|| {
        cluster.nomad("PUT", "system/gc", Json::Null);
        cluster.nomad("GET", "allocations", Json::Null) == json!([])
    });
    cluster.run("roles", &tasks).await_lines("t", 1);

    let is_oldest = cluster.node()["Attributes"]["nomad.version"] == "1.7.7";
    let siblings = of("", &[companion(&["a", "b"]), served("a").with(LOOKUP), served("b")]);
    assert_eq!(examine(&cluster, &siblings).failed.contains("may use a sibling's"), is_oldest);
}

e2e!(an_identity_that_gives_no_jwt_is_named);
fn an_identity_that_gives_no_jwt_is_named(setup: Setup) {
    let cluster = setup.start();
    let tasks = [Task::listener("main").anonymous(), kept().consul("").lifecycle("poststop", false)];
    assert_says(&examine(&cluster, &of("", &tasks)).failed, "Nomad gives it no JWT");
    assert_eq!(examine(&cluster, &batch(&tasks)).failed, "");
    let late = cluster.run("late", &tasks);
    late.await_state("main", "running");
    cluster.stop_job("late");

    let in_variable = kept().identity(&IDENTITY.replace("file", "env"));
    assert_says(
        &cluster.run("variable", &[in_variable]).await_event("t", "gets no Consul token"),
        "\nfile = true",
    );
    assert_says(&late.failure("t"), "Nomad gives a poststop task none");
}

e2e!(a_secondary_without_replication_is_named_for_identities_of_the_servers);
fn a_secondary_without_replication_is_named_for_identities_of_the_servers(setup: Setup) {
    let cluster = with_identities(setup).start_as_secondary(false);
    for (task, says) in
        [(native().with("consul {}"), "Nomad's own login fails"), (kept(), "cannot do logins")]
    {
        for report in
            [examine(&cluster, &of("", &[task])), Report::from_server(&cluster, "/run/job.nomad.hcl")]
        {
            assert_says(&report.failed, says);
            assert!(!report.skipped.contains("acl:read"), "{report:#?}");
        }
    }
}
