//! Tasks never notice that the daemon, the plugin or the agent went away.

use std::fs;
use std::process::Command;

use crate::support::*;

const COUNTER: &str =
    "trap 'echo hup >&2' HUP; n=0; while :; do echo $n; n=$((n + 1)); sleep 0.5 & wait; done";

e2e!(tasks_outlive_upgrades_and_crashes, v1_7_7, v1_11_3);
fn tasks_outlive_upgrades_and_crashes(setup: Setup) {
    let cluster = setup.start();
    let counter = || Task::script("t", COUNTER).on_hup("").jwt_ttl("1h");
    let mut allocs = cluster.run_many("ours", 10, counter());
    allocs.extend(cluster.run_many("both", 10, counter().consul_default().jwt_ttl("1h")));
    allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "running"));
    let victim = cluster.run("victim", &[Task::signalled("t").jwt_ttl("1h")]);
    victim.await_state("t", "running");
    victim.await_lines("t", 1);
    let pids = || Vec::from_iter(allocs.iter().map(|alloc| alloc.pid("t")));
    let tokens = || Vec::from_iter(allocs.iter().map(|alloc| alloc.token("t")));
    let before = (pids(), tokens());

    // Each with whether it is the agent that restarts.
    let upheavals: [(&(dyn Fn() + Sync), bool); 6] = [
        (&|| cluster.switch_release(), false),
        (&|| cluster.switch_release(), false),
        (&|| cluster.kill_daemon(), false),
        (&|| cluster.kill_plugin(), false),
        (&|| cluster.restart_agent("INT"), true),
        (&|| cluster.restart_agent("KILL"), true),
    ];
    for (round, (upheaval, restarts_agent)) in upheavals.into_iter().enumerate() {
        let old = victim.token("t");
        let stamps = Vec::from_iter(allocs.iter().map(|alloc| alloc.stamp("t")));
        upheaval();
        cluster.consul.revoke(&old);
        until_eq(|| cluster.attribute("version") == NEXT_VERSION, round == 0);
        let newcomer = cluster.run(&format!("new{round}"), &[Task::listener("t").jwt_ttl("1h")]);
        assert_eq!(newcomer.await_lines("t", 1).len(), 1);
        assert_eq!(cluster.consul.owner(&victim.next_token("t", &old)), "t");
        until_eq(|| victim.notices("t"), round + 1);
        // An exec gets through only once Nomad has recovered the task.
        allocs.iter().for_each(|alloc| {
            until(|| alloc.count_events("t", "Terminated") == 0 && alloc.runs_commands("t"))
        });
        // A restarted agent writes its own token over that of each task that it logs in too.
        let rewritten = || Vec::from_iter((0..20).filter(|&n| allocs[n].stamp("t") != stamps[n]));
        until_eq(rewritten, if restarts_agent { (10..20).collect() } else { vec![] });
        until_eq(|| (pids(), tokens()), before.clone());
    }
    for alloc in &allocs {
        let lines = alloc.await_lines("t", alloc.lines("t").len() + 1);
        assert_eq!(lines, Vec::from_iter((0..lines.len()).map(|n| n.to_string())));
        assert_eq!(
            (alloc.log("t", "stderr"), alloc.events("t"), alloc.state("t")["Restarts"].as_u64()),
            (String::new(), vec![], Some(0))
        );
    }
    assert_eq!((victim.notices("t"), cluster.consul.our_tokens().len()), (6, 27));
}

e2e_spread!(a_bad_binary_or_bad_state_costs_no_other_task, v1_11_3, v1_7_7);
fn a_bad_binary_or_bad_state_costs_no_other_task(setup: Setup) {
    let cluster = setup.start();
    let [sound, damaged] = ["sound", "damaged"].map(|job| cluster.run(job, &[Task::signalled("t")]));
    [&sound, &damaged].iter().for_each(|alloc| _ = alloc.await_state("t", "running"));
    let (daemon, installed, whole) =
        (cluster.daemon_pid(), cluster.path("plugins/nomad-driver-keeper"), fs::read(KEEPER).unwrap());
    let refuses = |content: &[u8], reason| {
        fs::write(cluster.path("draft"), content).unwrap();
        shell(&format!("chmod +x {0} && mv {0} {installed}", cluster.path("draft")));
        watch(|| string(&cluster.status()["upgrade_refused"]), |refusal| refusal.contains(reason));
        assert_eq!(cluster.daemon_pid(), daemon);
    };
    refuses(&whole[..whole.len() - 100], "it is cut short");
    refuses(&fs::read("/bin/true").unwrap(), "it is not nomad-driver-keeper");

    let too_new = cluster.path("keeper/tokens/later.json");
    fs::write(&too_new, r#"{"format":3,"record":{}}"#).unwrap();
    refuses(&whole, "later.json\" has format 3");
    let (is_installed, refusal) = cluster.keeper(&["install", "--plugin-dir", &cluster.path("plugins")]);
    assert!(!is_installed && refusal.contains("has format 3"), "{refusal}");

    let record = shell(&format!("ls {}", cluster.path(&format!("keeper/tokens/{}*", damaged.id))));
    fs::write(&record, "{\"format\":1,").unwrap();
    kill("KILL", daemon);
    assert_says(&damaged.await_event("t", "no longer kept"), &record);
    assert_eq!(items(&cluster.status()["refused"]).count(), 2);
    sound.revoke("t");
    until_eq(|| sound.notices("t"), 1);
    assert_eq!([&record, &too_new].map(|file| fs::metadata(file).unwrap().len()), [12, 24]);
}

e2e_spread!(an_exit_and_a_notice_survive_the_daemon, v1_7_7, v1_11_3);
fn an_exit_and_a_notice_survive_the_daemon(setup: Setup) {
    let cluster = setup.start();
    let told = cluster.run("told", &[Task::listener("t").on_hup("splay = \"6s\"").jwt_ttl("1h")]);
    told.await_state("t", "running");
    told.await_lines("t", 1);
    // The splay is random, and may be over before the daemon is caught.
    let (daemon, notices, token) = until_some(|| {
        let (notices, token) = (told.notices("t"), told.revoke("t"));
        let daemon = cluster.freeze_daemon();
        let record: Json =
            serde_json::from_str(&shell(&format!("cat {}", cluster.path("keeper/tokens/*")))).unwrap();
        if record["record"]["delivery"]["notice"]["due_at"].is_number() && told.notices("t") == notices {
            return Some((daemon, notices, token));
        }
        kill("CONT", daemon);
        until_eq(|| told.notices("t"), notices + 1);
        None
    });
    kill("KILL", daemon);
    assert_eq!(told.await_lines("t", notices + 2)[notices + 1], format!("hup env= file={token}"));
    cluster.stop_job("told");

    let script = "echo up; until test -e local/go; do sleep 0.1; done; echo last; exit 42";
    let alloc = cluster.run("exits", &[Task::script("t", script).jwt_ttl("1h")]);
    alloc.await_state("t", "running");
    let supervisor = alloc.supervisor("t");
    cluster.stop("nomad", "INT");
    kill("KILL", cluster.freeze_daemon());
    fs::write(alloc.path("t/local/go"), "").unwrap();
    until(|| !fs::exists(format!("/proc/{supervisor}")).unwrap());
    assert_eq!(cluster.consul.owner(&alloc.token("t")), "t");
    cluster.start("nomad");
    assert_eq!(
        (&alloc.exit("t")["exit_code"], alloc.lines("t")),
        (&json!("42"), vec!["up".into(), "last".into()])
    );
    cluster.await_clean();
}

e2e_spread!(no_process_escapes_and_no_bystander_is_hit, v1_11_3, v1_7_7);
fn no_process_escapes_and_no_bystander_is_hit(setup: Setup) {
    let cluster = setup.start();
    let daemons = || processes(|line| line == "sleep 4242");
    let start = |name: &str| {
        let script = "trap '' TERM INT HUP; (setsid sleep 4242 &); echo up; exec sleep 4242";
        let alloc =
            cluster.run(name, &[Task::script("t", script).with("kill_timeout = \"1s\"").jwt_ttl("1h")]);
        alloc.await_state("t", "running");
        until_eq(|| daemons().len(), 2);
        alloc
    };
    for round in ["sandboxed", "bare"] {
        let stopped = start(&format!("{round}-stopped"));
        cluster.stop_job(&format!("{round}-stopped"));
        stopped.await_state("t", "dead");
        assert_eq!(daemons(), [0; 0]);

        let orphaned = start(&format!("{round}-orphaned"));
        kill("KILL", orphaned.supervisor("t"));
        assert_says(&orphaned.failure("t"), "the exit status is not known");
        assert_eq!(daemons(), [0; 0]);

        let forgotten = start(&format!("{round}-forgotten"));
        let remembered = [vec![forgotten.supervisor("t")], daemons()].concat();
        cluster.stop("nomad", "INT");
        kill("KILL", cluster.freeze_daemon());
        remembered.iter().for_each(|pid| _ = shell(&format!("kill -9 {pid} || true")));
        until(|| remembered.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap()));
        let bystanders = Vec::from_iter(remembered.iter().map(|&pid| until_some(|| bystander(pid))));
        cluster.setup().plugin("sandbox = false");
        cluster.start("nomad");
        cluster.stop_job(&format!("{round}-forgotten"));
        forgotten.await_state("t", "dead");
        cluster.await_clean();
        for mut bystander in bystanders {
            assert_eq!(bystander.try_wait().unwrap(), None);
        }
    }
}

/// A process with this PID, unless another took it first.
fn bystander(pid: u32) -> Option<std::process::Child> {
    fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
    let mut child = Command::new("sleep").arg("1000").spawn().unwrap();
    if child.id() == pid {
        return Some(child);
    }
    // It may have taken the next PID that is wanted.
    child.kill().and_then(|()| child.wait()).unwrap();
    None
}

e2e!(a_second_agent_is_refused_the_state_directory);
fn a_second_agent_is_refused_the_state_directory(setup: Setup) {
    let cluster = setup.start();
    let alloc = cluster.run("first", &[Task::signalled("t")]);
    alloc.await_state("t", "running");
    until(|| cluster.records().contains(r#""candidate":null"#));
    let state = || shell(&format!("find {} -printf '%p %i %T@\\n'", cluster.path("keeper")));
    let before = state();

    // Its two probes of the plugin, and its real launch, all leave the directory alone.
    let config = cluster.path("nomad.d/keeper.hcl");
    shell(&format!(
        "mkdir -p /run/second/nomad.d && cp {config} /run/second/nomad.d && echo 127.0.0.3 >/run/second/address"
    ));
    run(Command::new(project("scripts/cluster")).args(["start", "/run/second", "nomad"]));
    let log = fs::read_to_string("/run/second/nomad.log").unwrap();
    assert_says(&log, "is in use by another agent's plugin");
    assert_eq!(state(), before);
    alloc.revoke("t");
}
