//! Containers that follow their own token with a template on `_keeper/token`, and have no companion.

use std::time::{Duration, Instant};

use super::fixtures::*;
use crate::support::*;

const RESTART: &str = "env = true";
const SIGNAL: &str = "change_mode = \"signal\"\nchange_signal = \"SIGHUP\"";

fn listener(name: &str, mode: &str) -> Task {
    token_reader(Task::listener(name).anonymous(), mode)
}

fn rendered(alloc: &Alloc, task: &str) -> String {
    alloc.read(&format!("{task}/secrets/consul.env")).trim_start_matches("CONSUL_HTTP_TOKEN=").into()
}

/// Waits for the task's line of this number, which must show a live token of its own. Returns that token.
#[track_caller]
fn await_notice(alloc: &Alloc, task: &str, number: usize, word: &str) -> String {
    let line = alloc.await_lines(task, number).remove(number - 1);
    let token = line.rsplit('=').next().unwrap().to_owned();
    assert!(line.starts_with(word), "{line}");
    if word == "start" && task != "signalled" {
        assert_says(&line, &format!("env={token}"));
    }
    let meta = alloc.cluster.consul.login_meta(&token);
    assert_eq!([&meta["alloc_id"], &meta["task"]], [&*alloc.id, task]);
    token
}

e2e_spread!(each_task_of_the_lifecycle_gets_its_own_token, v1_11_3, v1_9_7);
fn each_task_of_the_lifecycle_gets_its_own_token(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let until_told = "echo start env=$CONSUL_HTTP_TOKEN; until test -e /local/go; do sleep 0.2; done";
    let once =
        |hook| token_reader(Task::script(hook, until_told).anonymous(), RESTART).lifecycle(hook, false);
    let hooks = ["prestart", "poststart", "poststop"];
    let alloc = cluster.run("phases", &[&hooks.map(once)[..], &[listener("main", RESTART)]].concat());
    let runs_once = |hook: &str| {
        let token = await_notice(&alloc, hook, 1, "start");
        std::fs::write(alloc.path(&format!("{hook}/local/go")), "").unwrap();
        assert_eq!(alloc.exit(hook)["exit_code"], "0");
        token
    };
    runs_once("prestart");
    await_notice(&alloc, "main", 1, "start");
    runs_once("poststart");

    // The poststop task starts with the successor of the token that Nomad has for it.
    let unused = alloc.live_token("poststop");
    cluster.consul.revoke(&unused);
    let began = Instant::now();
    cluster.stop_job("phases");
    assert_ne!(runs_once("poststop"), unused);
    println!("from the job's stop to the end of its poststop task: {:?}", began.elapsed());
    cluster.await_no_trace();
}

e2e_spread!(only_a_new_token_gives_a_notice_and_only_to_its_task, v1_9_7, v1_11_3);
fn only_a_new_token_gives_a_notice_and_only_to_its_task(setup: Setup) {
    let logout_delay = Duration::from_secs(8);
    let cluster = setup.relay(&format!("logout_delay = \"{logout_delay:?}\"")).start_relayed();
    // Nomad renews all JWTs of an allocation as often as its shortest needs.
    let short = "name = \"other\"\naud = [\"other\"]\nttl = \"20s\"";
    let long =
        "identity {\nname = \"consul_default\"\naud = [\"consul.io\"]\nttl = \"8760h\"\nfile = true\n}";
    let names = ["restarted", "signalled"];
    let tasks = [listener(names[0], RESTART).identity(short).with(long), listener(names[1], SIGNAL)];
    let alloc = cluster.run("notices", &tasks);
    for name in names {
        await_notice(&alloc, name, 1, "start");
        alloc.await_state(name, "running");
    }
    let counts = || names.map(|name| alloc.lines(name).len());

    for (name, word, expected) in [("restarted", "start", [2, 1]), ("signalled", "hup", [2, 2])] {
        let old = rendered(&alloc, name);
        let began = Instant::now();
        cluster.consul.revoke(&old);
        until(|| alloc.lines(name).len() > 1);
        println!("from the revocation to the {word}: {:?}", began.elapsed());
        await_notice(&alloc, name, 2, word);
        assert_eq!(counts(), expected);
    }

    let old = rendered(&alloc, "signalled");
    let began = Instant::now();
    let (is_done, said) = cluster.keeper(&["rotate", &alloc.id, "signalled"]);
    assert!(is_done, "{said}");
    assert_ne!(await_notice(&alloc, "signalled", 3, "hup"), old);
    until(|| cluster.consul.token(&old).is_none());
    assert!(began.elapsed() >= logout_delay, "the old token lasted only {:?}", began.elapsed());

    let tokens = names.map(|name| rendered(&alloc, name));
    alloc.await_renewals("restarted", 3);
    cluster.switch_release();
    alloc.await_renewals("restarted", 3);
    cluster.restart_agent("INT");
    alloc.await_renewals("restarted", 4);
    assert_eq!((names.map(|name| rendered(&alloc, name)), counts()), (tokens.clone(), [2, 3]));

    // The template of the new agent is listening.
    cluster.consul.revoke(&tokens[1]);
    await_notice(&alloc, "signalled", 4, "hup");
    cluster.stop_job("notices");
    cluster.await_no_trace();
}

e2e!(doctor_advises_a_companion_where_nomad_mixes_up_tokens, v1_7_7);
fn doctor_advises_a_companion_where_nomad_mixes_up_tokens(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let doctor = |tasks: &[Task]| {
        std::fs::write("/run/job.nomad.hcl", job("j", &[group("g", "", tasks)])).unwrap();
        cluster.keeper(&["doctor", "/run/job.nomad.hcl"])
    };
    let (is_sound, findings) = doctor(&[listener("a", RESTART), listener("b", RESTART)]);
    assert!(!is_sound && findings.contains("companion"), "{findings}");
    let (is_sound, findings) = doctor(&[listener("a", RESTART)]);
    assert!(is_sound, "{findings}");
}
