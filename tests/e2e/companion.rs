//! Tasks on Docker and other drivers, served by a companion.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use crate::support::*;

const RESTART: &str = "env = true\nchange_mode = \"restart\"";
const SIGNAL: &str = "change_mode = \"signal\"\nchange_signal = \"SIGHUP\"";

fn container(name: &str, mode: &str) -> Task {
    Task::listener(name).in_docker().served(mode)
}

#[track_caller]
fn starts_with_its_own_token(alloc: &Alloc, task: &str) -> String {
    let lines = alloc.await_lines(task, 1);
    let token = alloc.read(&format!("{task}/secrets/keeper_token"));
    // Nomad allows no signal for a template that sets variables.
    let variable = if task == "signalled" { "" } else { &token };
    assert_eq!(lines, [format!("start env={variable} file={token}")]);
    assert_eq!(alloc.cluster.consul.owner(&token), task);
    token
}

e2e_spread!(containers_get_their_own_tokens_without_nomad_acls, v1_7_7, v1_11_3);
fn containers_get_their_own_tokens_without_nomad_acls(setup: Setup) {
    containers_get_their_own_tokens(setup);
}

e2e_spread!(containers_get_their_own_tokens_with_nomad_acls, v1_11_3, v1_7_7);
fn containers_get_their_own_tokens_with_nomad_acls(setup: Setup) {
    containers_get_their_own_tokens(setup.file("nomad-acls", ""));
}

fn containers_get_their_own_tokens(setup: Setup) {
    let proxy = Proxy::start();
    let cluster = setup.proxied("").start_with_docker();
    proxy.handle(|request| {
        if request.is("login") {
            std::thread::sleep(Duration::from_secs(10));
        }
        request.forward()
    });
    for path in ["nomad/jobs", "nomad/jobs/p1", "nomad/jobs/p1/g", "nomad/jobs/p1/g/a"] {
        cluster.nomad("PUT", &format!("var/{path}"), json!({"Items": {"a": "b"}}));
    }
    let names = ["a", "signalled", "late"];
    let late = container("late", RESTART).lifecycle("poststart", true);
    let alloc = cluster.run(
        "p1",
        &[
            Task::companion(&names),
            container("a", RESTART),
            container("signalled", SIGNAL).with("user = \"1000\""),
            late,
        ],
    );
    starts_with_its_own_token(&alloc, "a");
    proxy.handle(Request::forward);
    let tokens = names.map(|name| starts_with_its_own_token(&alloc, name));
    assert_eq!(names.map(|name| alloc.token(name)), tokens);
    let holders = shell(&format!("grep -rlsF -D skip {} {} || true", tokens[0], alloc.path("").display()));
    let is_in_place = |path: &str| path.contains("/a/secrets/") || path.contains("/logs/a.stdout");
    assert!(holders.lines().count() >= 3 && holders.lines().all(is_in_place), "{holders}");

    let counts = || names.map(|name| alloc.lines(name).len());
    alloc.await_renewals("a", 1);
    assert_eq!(counts(), [1, 1, 1]);
    let a = alloc.revoke("a");
    assert_eq!(alloc.await_lines("a", 2)[1], format!("start env={a} file={a}"));
    assert_eq!(counts(), [2, 1, 1]);
    let b = alloc.revoke("signalled");
    assert_eq!(alloc.await_lines("signalled", 2)[1], format!("hup env= file={b}"));

    // Nothing below may change a token, or restart anything but what is named.
    let tokens = names.map(|name| alloc.token(name));
    alloc.restart("late");
    alloc.restart("keeper");
    cluster.kill_plugin();
    cluster.kill_daemon();
    cluster.switch_release();
    cluster.stop("nomad", "INT");
    cluster.start("nomad");
    alloc.await_renewals("a", 3);
    assert_eq!((names.map(|name| alloc.token(name)), counts()), (tokens.clone(), [2, 2, 2]));
    assert!(items(&cluster.status()["tokens"]).all(|token| token["state"] == "ok"), "{}", cluster.status());

    cluster.stop_job("p1");
    names.iter().for_each(|name| _ = alloc.await_state(name, "dead"));
    assert_eq!(tokens.map(|token| cluster.consul.owner(&token)), names);
    cluster.await_clean();
}

e2e!(other_drivers_are_served_and_nomads_own_token_loses, v1_7_7, v1_11_3);
fn other_drivers_are_served_and_nomads_own_token_loses(setup: Setup) {
    let cluster = setup
        .file(
            "nomad-server.d/identity.hcl",
            "consul {\ntask_identity {\naud = [\"consul.io\"]\nttl = \"1h\"\n}\n}",
        )
        .file(
            "nomad.d/chroot.hcl",
            "client {\nchroot_env { \"/run/c/image/bin\" = \"/bin\", \"/etc/passwd\" = \"/etc/passwd\" }\n}",
        )
        .start_with_docker();
    let expiring = Task::companion(&["t"]).consul(cluster.expiring_method());
    let expiring = cluster.run("expiring", &[expiring, container("t", RESTART).with("consul {}")]);
    let first = starts_with_its_own_token(&expiring, "t");
    assert_says(&cluster.consul.get("acl/tokens").to_string(), "nomad_task_t");
    until_eq(|| expiring.token("t"), first.clone());

    std::thread::scope(|scope| {
        scope.spawn(|| {
            let lines = expiring.await_lines("t", 2);
            assert!(
                !lines[1].contains(&first) && cluster.consul.token(&first).is_some(),
                "the old token outlasts the switch"
            );
        });
        serves_every_driver_with_the_right_owner(&cluster);
    });
}

fn serves_every_driver_with_the_right_owner(cluster: &Cluster) {
    let names = ["docker", "raw_exec", "exec"];
    let task = |driver| match driver {
        "docker" => container(driver, RESTART),
        _ => Task::listener(driver).driver(driver).served(RESTART),
    };
    let alloc = cluster.run(
        "drivers",
        &[vec![Task::companion(&names)], names.map(|name| task(name).consul_default()).into()].concat(),
    );
    for name in names {
        let token = starts_with_its_own_token(&alloc, name);
        until_eq(|| alloc.token(name), token);
    }
    for name in names {
        let token = alloc.revoke(name);
        assert_eq!(alloc.await_lines(name, 2)[1], format!("start env={token} file={token}"));
        until_eq(|| alloc.token(name), token);
    }

    let narrow = Task::companion(&["t"]).consul("uid = 1000\ngid = 2000\nperms = \"0640\"");
    let narrow = cluster.run("narrow", &[narrow, container("t", RESTART).with("user = \"1000\"")]);
    let private = cluster.run(
        "private",
        &[Task::companion(&["t"]), container("t", RESTART).with("user = \"65534\"").jwt_ttl("1h")],
    );
    let access = |alloc: &Alloc, file| {
        until_eq(|| alloc.token("t"), starts_with_its_own_token(alloc, "t"));
        let file = fs::metadata(alloc.path(&format!("t/secrets/{file}"))).unwrap();
        (file.uid(), file.gid(), file.mode() & 0o777)
    };
    for file in ["keeper_token", "consul_token"] {
        assert_eq!(access(&narrow, file), (1000, 2000, 0o640));
        assert_eq!(access(&private, file), access(&private, "nomad_consul.jwt"));
    }
}

e2e_spread!(nobody_waits_in_silence, v1_11_3, v1_7_7);
fn nobody_waits_in_silence(setup: Setup) {
    let cluster = setup.start_with_docker();
    let with = |job, companion: Task, task: Task| cluster.run(job, &[companion, task]);
    let usual = || container("t", RESTART);
    let outside = with("outside", Task::companion(&["../x"]), usual());
    let misspelt = with("misspelt", Task::companion(&["tt"]), usual());
    let anonymous = with("anonymous", Task::companion(&["t"]), usual().anonymous());
    let refused = with("refused", Task::companion(&["t"]).consul("auth_method = \"nope\""), usual());
    let abandoned =
        with("abandoned", Task::companion(&["t"]).consul("auth_method = \"nope\""), container("t", SIGNAL));
    let main = || Task::listener("main").anonymous();
    let early =
        cluster.run("early", &[Task::companion(&["t"]), usual().lifecycle("prestart", false), main()]);
    let late = cluster.run("late", &[Task::companion(&["t"]), usual().lifecycle("poststop", false), main()]);

    let odd = "a\"}}{{ 'b` c";
    cluster.consul.bind(cluster.method_without_rules(Json::Null), "any", "");
    let quoted = with(
        "q\"}}{{",
        Task::companion(&[odd]).consul("auth_method = \"bare\""),
        Task::listener(odd).driver("raw_exec").served(RESTART),
    );
    starts_with_its_own_token(&quoted, odd);

    assert_says(&outside.failure("keeper"), "give the bare name");
    assert_says(&misspelt.await_event("keeper", "\"tt\""), "correct its name in serve");
    for task in ["keeper", "t"] {
        assert_says(&anonymous.await_event(task, "\"t\" is held"), "add this:\nidentity {");
        assert_says(&refused.await_event(task, "\"t\" degraded"), "correct auth_method");
    }
    assert_says(&early.failure("keeper"), "a prestart task cannot be served");
    late.await_state("main", "running");
    cluster.stop_job("late");
    assert_says(&late.failure("t"), "A poststop task cannot be served");
    // The plugin ends Nomad's wait at the gate. This template sets no variables, so only an error stops its task.
    cluster.stop_job("refused");
    refused.await_state("t", "dead");
    fs::write(abandoned.path("t/.keeper-wait"), "turned away").unwrap();
    assert_says(&abandoned.failure("t"), "the companion stopped before this task had a token");
    for alloc in [outside, misspelt, anonymous, refused, abandoned, early, late] {
        assert_eq!(alloc.lines("t"), [""; 0], "a task ran without a token");
    }
}

e2e!(a_served_token_waits_for_an_absent_agent_and_has_one_keeper);
fn a_served_token_waits_for_an_absent_agent_and_has_one_keeper(setup: Setup) {
    let cluster = setup.start();
    let companion = || Task::companion(&["t"]).consul("logout_delay = \"0s\"");
    let task = Task::listener("t").driver("raw_exec").jwt_ttl("1h").served(RESTART);
    let alloc = cluster.run("twice", &[companion(), companion().named("second"), task]);
    let old = starts_with_its_own_token(&alloc, "t");
    alloc.await_state("t", "running");
    until_eq(|| ["keeper", "second"].map(|name| alloc.count_events(name, "kept already")).iter().sum(), 1);
    assert_eq!(cluster.consul.our_tokens().len(), 1);

    cluster.stop("nomad", "KILL");
    let mut rotate = cluster.cli("nomad-driver-keeper").args(["rotate", &alloc.id]).spawn().unwrap();
    until_eq(|| cluster.status()["tokens"][0]["fault"].clone(), json!("the Nomad agent is away"));
    assert_eq!((cluster.consul.owner(&old), cluster.consul.our_tokens().len()), ("t".into(), 2));
    cluster.start("nomad");
    assert!(rotate.wait().unwrap().success());
    until(|| cluster.consul.token(&old).is_none());
    cluster.stop_job("twice");
    cluster.await_clean();
}

/// Runs its arguments under a seccomp filter that answers `landlock_create_ruleset` as an old kernel does.
const WITHOUT_LANDLOCK: &str = r#"
import ctypes, os, struct, sys
load_number, unless_444_skip, enosys, allow = (0x20, 0, 0, 0), (0x15, 0, 1, 444), (6, 0, 0, 0x50026), (6, 0, 0, 0x7FFF0000)
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in [load_number, unless_444_skip, enosys, allow]))
assert ctypes.CDLL(None).prctl(22, 2, struct.pack("HP", 4, ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])"#;

e2e!(a_companion_needs_no_landlock);
fn a_companion_needs_no_landlock(setup: Setup) {
    let cluster = setup.empty();
    cluster.start("docker");
    let mut up = std::process::Command::new("/usr/bin/python3");
    run(up.args(["-c", WITHOUT_LANDLOCK, &project("scripts/cluster"), "up", &cluster.path("")]));
    let alloc = cluster.run("served", &[Task::companion(&["t"]), container("t", RESTART)]);
    starts_with_its_own_token(&alloc, "t");
    assert_says(&cluster.run("process", &[Task::listener("t")]).failure("t"), "the sandbox needs Landlock");
    assert_eq!(cluster.attribute("sandbox"), "unavailable");
}
