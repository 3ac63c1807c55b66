//! `doctor` names the cause.

mod risks;
mod verdicts;

use std::fs;
use std::process::Command;

use crate::support::*;

/// The messages of one run, each ending in an empty line.
#[derive(Debug)]
struct Report {
    failed: String,
    skipped: String,
}

impl Report {
    /// The exit code must agree.
    #[track_caller]
    fn of(command: &mut Command) -> Self {
        let output = command.arg("--json").output().unwrap();
        let findings: Json =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", text(&output)));
        let [failed, skipped] = ["fail", "skip"].map(|verdict| {
            let found = items(&findings).filter(|finding| finding["verdict"] == verdict);
            found.map(|finding| string(&finding["message"]) + "\n\n").collect::<String>()
        });
        assert_eq!(output.status.code(), Some((!failed.is_empty()).into()));
        Self { failed, skipped }
    }

    fn from_client(cluster: &Cluster, file: &str) -> Self {
        Self::of(&mut doctor(cluster, &[file]))
    }

    /// As on a machine with no daemon.
    fn from_server(cluster: &Cluster, file: &str) -> Self {
        Self::of(doctor(cluster, &[file, "--state-dir", "/run/none"]).env("NOMAD_ADDR", "127.0.0.1:4656"))
    }

    /// The HCL or the commands, which follow the first line of a message.
    fn lines_to_paste(&self) -> String {
        Vec::from_iter(self.failed.split("\n\n").flat_map(|message| message.lines().skip(1))).join("\n")
    }
}

#[track_caller]
fn failures(command: &mut Command) -> String {
    Report::of(command).failed
}

#[track_caller]
fn examine(cluster: &Cluster, hcl: &str) -> Report {
    fs::write("/run/job.nomad.hcl", hcl).unwrap();
    Report::from_client(cluster, "/run/job.nomad.hcl")
}

#[track_caller]
fn run_printed(cluster: &Cluster, commands: &str) {
    assert_ne!(commands, "");
    run(cluster.cli("sh").args(["-ec", &format!("PATH=$PATH:{}\n{commands}", cluster.path("plugins"))]));
}

fn doctor(cluster: &Cluster, args: &[&str]) -> Command {
    let mut command = cluster.cli("nomad-driver-keeper");
    command.arg("doctor").args(args);
    command
}

#[track_caller]
fn diagnose(cluster: &Cluster, more: &str, tasks: &[Task]) -> String {
    examine(cluster, &job("j", &[group("g", more, tasks)])).failed
}

fn plain_container(name: &str) -> Task {
    Task::listener(name).in_docker()
}

e2e!(each_broken_link_of_the_chain_is_named);
fn each_broken_link_of_the_chain_is_named(setup: Setup) {
    let cluster = setup.start();
    let consul = &cluster.consul;
    let alloc = cluster.run("sound", &[Task::signalled("t").jwt_ttl("1h")]);
    alloc.await_state("t", "running");
    let examine = || failures(&mut doctor(&cluster, &[&alloc.id[..7]]));
    let (is_well, report) = cluster.keeper(&["doctor", &alloc.id.to_uppercase(), "t"]);
    assert!(is_well && report.lines().all(|line| line.starts_with("ok  ")), "{report}");
    for step in ["installed and loaded", "a binding rule matches", "clock agrees", "logged out"] {
        assert_says(&report, step);
    }
    assert_eq!((failures(&mut doctor(&cluster, &[])), consul.our_tokens().len()), (String::new(), 1));

    // Changing a method keeps its tokens, so the task runs on.
    let method = consul.get("acl/auth-method/nomad-workloads");
    let change = |field: &str, value: Json| {
        let mut method = method.clone();
        method["Config"][field] = value;
        consul.must("PUT", "acl/auth-method/nomad-workloads", method);
    };
    change("BoundAudiences", json!(["other"]));
    assert_says(&examine(), "make the identity's aud one of the method's BoundAudiences");
    let failed = cluster.run("failed", &[Task::listener("t")]);
    failed.failure("t");
    assert_says(&failures(&mut doctor(&cluster, &[&failed.id])), "BoundAudiences");

    let proxy = Proxy::start();
    let keys = http().get(string(&method["Config"]["JWKSURL"])).send().unwrap().text().unwrap();
    proxy.handle(move |_| Reply::new(200, &keys));
    change("JWKSURL", json!("http://127.0.0.1:8600/keys"));
    proxy.handle(|_| Reply::new(502, ""));
    assert_says(&examine(), "cannot fetch Nomad's keys");

    change("BoundAudiences", json!(["consul.io"]));
    for rule in items(&consul.get("acl/binding-rules")) {
        consul.must("DELETE", &format!("acl/binding-rule/{}", string(&rule["ID"])), Json::Null);
    }
    assert_says(&examine(), "has no binding rule");
    assert_eq!(consul.our_tokens().len(), 1);
    consul.must("DELETE", "acl/auth-method/nomad-workloads", Json::Null);
    assert_says(&examine(), "create it, or correct auth_method");
    assert_says(&failures(&mut doctor(&cluster, &[])), "create it, or correct auth_method");
    cluster.stop("consul", "INT");
    assert_says(&examine(), "cannot reach Consul at 127.0.0.1:8500");
}

e2e!(a_wrong_node_or_consul_is_named);
fn a_wrong_node_or_consul_is_named(setup: Setup) {
    let options = "consul {\naddress = \"127.0.0.1:8501\"\nca_file = \"/run/tls/other-ca.pem\"\n}";
    let cluster = setup.with_tls().plugin(options).start();
    assert_says(&failures(&mut doctor(&cluster, &[])), "its certificate is not trusted: check ca_file");

    cluster.stop("nomad", "INT");
    fs::remove_file(cluster.path("plugins/nomad-driver-keeper")).unwrap();
    cluster
        .setup()
        .file("nomad.d/keeper.hcl", "")
        .file("consul-open.address", "127.0.0.4")
        .file("consul-open.d/no-acls", "");
    cluster.setup().file("consul-open.d/open.hcl", "acl { enabled = false }");
    for agent in ["nomad", "consul-open"] {
        cluster.start(agent);
    }
    let advice = "run `nomad-driver-keeper install --plugin-dir /run/c/plugins`";
    assert_says(&failures(&mut doctor(&cluster, &[])), advice);
    // While the daemon lasts, `doctor` reaches Consul as that does.
    kill("TERM", cluster.daemon_pid());
    until(|| cluster.status().is_null());
    let failed = failures(doctor(&cluster, &[]).env("CONSUL_HTTP_ADDR", "127.0.0.4"));
    assert_says(&failed, advice);
    assert_says(&failed, "Consul's ACLs are off");
    let command = failed.split('`').nth(1).unwrap();
    run(cluster.cli("sh").args(["-c", &format!("{}/{command}", KEEPER.rsplit_once('/').unwrap().0)]));
    assert!(fs::exists(cluster.path("plugins/nomad-driver-keeper")).unwrap());
}

e2e!(each_trap_in_a_job_comes_with_its_lines);
fn each_trap_in_a_job_comes_with_its_lines(setup: Setup) {
    let cluster = setup.start();
    let task = || Task::listener("t");
    let template = |data: &str| format!("template {{\ndata = {data:?}\ndestination = \"secrets/x\"\n}}");
    for (tasks, lines) in [
        (vec![task().identity(&IDENTITY.replace("file = true", ""))], "\nfile = true"),
        (vec![task().identity(&IDENTITY.replace("ttl = \"20s\"", ""))], "\nttl = \"1h\""),
        (
            vec![task().identity(&format!("{IDENTITY}\nchange_mode = \"restart\""))],
            "\nchange_mode = \"restart\"",
        ),
        (vec![task().consul("").anonymous()], "\nidentity {\n  name = \"consul\""),
        (
            vec![task().with(&template("{{ env  \"CONSUL_TOKEN\" }}"))],
            "\nfile {\n  destination = \"secrets/x\"",
        ),
        (vec![task().consul("service { name = \"t\" }")], "\nservice {\n  provider = \"nomad\""),
        (
            vec![Task::companion(&["t"]), plain_container("t")],
            "\ntemplate {\n  source      = \"local/consul.env.tpl\"",
        ),
        (vec![Task::companion(&["tt"]), plain_container("t")], "serves \"tt\", which is no task"),
    ] {
        let failed = diagnose(&cluster, "", &tasks);
        assert_says(&failed, lines);
        assert_eq!(failed.matches("task \"").count(), 1, "{failed}");
    }
    assert_eq!(diagnose(&cluster, "", &[task().with(&template("{{ env \"HOME\" }}"))]), "");
    fs::write("/run/job.nomad.hcl", "job {").unwrap();
    assert_says(&cluster.keeper(&["doctor", "/run/job.nomad.hcl"]).1, "job.nomad.hcl:1");
}

/// The block that begins with `opening`, up to the brace that closes it.
#[track_caller]
fn printed_block(text: &str, opening: &str) -> String {
    assert_says(text, opening);
    let mut block = String::new();
    for piece in text[text.find(opening).unwrap()..].split_inclusive('}') {
        block += piece;
        if block.matches('{').count() == block.matches('}').count() {
            break;
        }
    }
    block
}

e2e!(the_blocks_that_keeper_prints_work_as_printed);
fn the_blocks_that_keeper_prints_work_as_printed(setup: Setup) {
    let cluster = setup.start();
    let network = "network {\nport \"http\" {}\n}";
    let advice = |tasks: &[Task], opening| {
        fs::write("/run/job.nomad.hcl", job("j", &[group("g", network, tasks)])).unwrap();
        printed_block(&cluster.keeper(&["doctor", "/run/job.nomad.hcl"]).1, opening)
    };

    let anonymous = || Task::listener("t").consul("").anonymous();
    let from_error = printed_block(&cluster.run("refused", &[anonymous()]).failure("t"), "identity {");
    let mended = cluster.run("from-error", &[anonymous().with(&from_error)]);
    assert_eq!(cluster.consul.owner(&mended.next_token("t", "")), "t");

    // `status` prints the same advice for a running task whose JWT has gone.
    mended.await_state("t", "running");
    fs::remove_file(mended.path("t/secrets/nomad_consul.jwt")).unwrap();
    cluster.consul.revoke(&mended.token("t"));
    let status = watch(|| cluster.keeper(&["status"]).1, |status| status.contains("identity {"));
    assert_eq!(printed_block(&status, "identity {"), from_error);

    let template = "template {\ndata = \"{{ env `CONSUL_TOKEN` }}\"\ndestination = \"secrets/x\"\n}";
    let identity = advice(&[anonymous()], "identity {");
    let file = advice(&[Task::listener("t").with(template)], "file {");
    let service = advice(&[Task::listener("t").consul("service { name = \"t\" }")], "service {");
    let options = format!("{file}\nservice {{ name = \"t\" }}");
    let tasks = [Task::listener("t").anonymous().with(&identity).with(&service).consul(&options)];
    assert_eq!(diagnose(&cluster, network, &tasks), "");
    let mended = cluster.run_group("from-doctor", network, &tasks);
    mended.await_state("t", "running");
    assert_says(&mended.read("t/secrets/x"), &mended.next_token("t", ""));

    let companion = || Task::bare("keeper").anonymous().config("serve = [\"t\"]");
    let served = || Task::listener("t").driver("raw_exec");
    let lifecycle = advice(&[companion(), served()], "lifecycle {");
    let template = advice(&[companion(), served()], "template {");
    let tasks = [companion().with(&lifecycle), served().with(&template)];
    assert_eq!(diagnose(&cluster, "", &tasks), "");
    let mended = cluster.run("served", &tasks);
    assert_says(&mended.await_lines("t", 1)[0], &format!("env={}", mended.next_token("t", "")));
}

e2e!(the_problems_of_nomads_own_tokens_are_named, v1_7_7, v1_11_3);
fn the_problems_of_nomads_own_tokens_are_named(setup: Setup) {
    let cluster = setup.file("nomad.d/consul-token.hcl", "").start();
    let is_old = cluster.node()["Attributes"]["nomad.version"] == "1.7.7";
    let logs_in = |name| plain_container(name).consul_default();
    let service =
        |more: &str| format!("service {{\nname = \"s\"\nidentity {{ aud = [\"consul.io\"] }}\n{more}\n}}");
    assert_eq!(diagnose(&cluster, "", &[logs_in("a")]), "");

    assert_eq!(
        diagnose(&cluster, "", &[logs_in("a"), logs_in("b")]).contains("the token of one of them"),
        is_old
    );
    let noisy = IDENTITY.replace("\"consul\"", "\"consul_default\"") + "\nchange_mode = \"restart\"";
    assert_says(
        &diagnose(&cluster, "", &[plain_container("a").identity(&noisy)]),
        "gets a restart at each JWT renewal",
    );
    let meshed = "network { mode = \"bridge\" }\n".to_owned()
        + &service("port = 80\nconnect {\nsidecar_service {}\n}");
    assert_says(
        &diagnose(&cluster, &meshed, &[plain_container("a")]),
        "Set consul.token in the client's configuration",
    );
    assert_eq!(
        diagnose(&cluster, &service(""), &[plain_container("a")]).contains("Nomad before 1.9.1"),
        is_old
    );

    let mut method = cluster.consul.get("acl/auth-method/nomad-workloads");
    method["MaxTokenTTL"] = json!("1h");
    cluster.consul.must("PUT", "acl/auth-method/nomad-workloads", method);
    assert_says(&diagnose(&cluster, &service(""), &[plain_container("a")]), "has a MaxTokenTTL");

    cluster.stop("nomad", "INT");
    cluster
        .setup()
        .file("nomad.d/consul-token.hcl", &format!("consul {{ token = {:?} }}", cluster.consul.root_token));
    cluster.start("nomad");
    assert!(!diagnose(&cluster, &meshed, &[plain_container("a")]).contains("x-consul-token"));
}

e2e!(missing_token_replication_is_named);
fn missing_token_replication_is_named(setup: Setup) {
    let cluster = setup.start_as_secondary(false);
    assert_says(&failures(&mut doctor(&cluster, &[])), "enable_token_replication");
    assert_says(
        &diagnose(&cluster, "", &[plain_container("a").consul_default()]),
        "Nomad's own login fails with a 500",
    );
}
