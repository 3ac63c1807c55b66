//! The main job: each task has its own token, and hears only of real changes.

use std::collections::HashSet;
use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::support::*;

e2e!(each_task_has_its_own_token_and_none_is_left, v1_7_7, v1_9_7, v1_11_3);
fn each_task_has_its_own_token_and_none_is_left(setup: Setup) {
    let cluster = setup.start();
    let (consul, names) = (&cluster.consul, ["a", "b", "c"]);
    for name in names {
        consul.role(
            &format!("roles-{name}"),
            &consul.policy(name, &format!("key \"{name}\" {{ policy = \"write\" }}")),
        );
    }
    for identity in [std::convert::identity, Task::consul_default] {
        let [a, b, c] = names.map(|name| identity(Task::listener(name)));
        let alloc = cluster
            .run("roles", &[a, b, c.lifecycle("poststart", true), Task::listener("plain").anonymous()]);
        for name in names {
            alloc.await_state(name, "running");
            let started = alloc.await_lines(name, 1);
            let token = alloc.token(name);
            assert_eq!(started, [format!("start env={token} file={token}")]);
            assert_eq!(
                alloc.read(&format!("{name}/secrets/consul.env")),
                format!("CONSUL_HTTP_TOKEN={token}\nCONSUL_TOKEN={token}\n")
            );
            assert_eq!(consul.owner(&token), name);
            assert_eq!(consul.token(&token).unwrap()["Roles"][0]["Name"], format!("roles-{name}"));
            for key in names {
                assert_eq!(
                    consul.call("PUT", &format!("kv/{key}"), &token, json!(1)).0,
                    if key == name { 200 } else { 403 }
                );
            }
            let file = fs::metadata(alloc.path(&format!("{name}/secrets/consul_token"))).unwrap();
            assert_eq!((file.uid().to_string(), file.mode() & 0o777), (alloc.sh(name, "id -u"), 0o600));
        }
        assert_eq!(HashSet::from(names.map(|name| alloc.token(name))).len(), 3);
        assert_eq!(alloc.await_lines("plain", 1), ["start env= file="]);
        assert_eq!(consul.our_tokens().len(), 3);
        cluster.stop_job("roles");
        cluster.await_clean();
    }
}

e2e!(renewals_pass_in_silence_and_a_new_token_gives_one_notice, v1_7_7, v1_9_7, v1_11_3);
fn renewals_pass_in_silence_and_a_new_token_gives_one_notice(setup: Setup) {
    let cluster = setup.start();
    let script = r#"change_mode = "script"
            change_script {
              command = "/bin/sh"
              args    = ["-c", "cat $CONSUL_HTTP_TOKEN_FILE >> local/told; echo >> local/told"]
            }"#;
    let file = "change_mode = \"noop\"\nfile {\ndestination = \"secrets/app/env\"\ndata = \"T={{token}} {{ other }} $$\"\n}";
    let names = ["restart", "signal", "script", "noop"];
    let alloc = cluster.run(
        "modes",
        &[
            Task::listener("restart").consul("splay = \"1s\""),
            Task::signalled("signal"),
            Task::listener("script").consul(script),
            Task::listener("noop").consul(file),
        ],
    );
    let noisy = Task::signalled("t")
        .identity(&format!("{IDENTITY}\nchange_mode = \"signal\"\nchange_signal = \"SIGHUP\""));
    let noisy = cluster.run("noisy", &[noisy]);

    let stamps = || names.map(|name| alloc.stamp(name));
    let mut lines = names.map(|name| alloc.await_lines(name, 1));
    let before = stamps();
    alloc.await_renewals("noop", 3);
    assert_eq!(stamps(), before);
    assert_eq!(names.map(|name| alloc.lines(name)), lines);
    assert!(names.iter().all(|name| alloc.events(name).is_empty()));

    // By now the JWT of the first login has expired.
    for (index, name) in names.into_iter().enumerate() {
        let token = alloc.revoke(name);
        assert_eq!(cluster.consul.owner(&token), name);
        alloc.await_event(name, "replaced because it was deleted in Consul");
        match name {
            "restart" => lines[index].push(format!("start env={token} file={token}")),
            "signal" => lines[index].push(format!("hup env= file={token}")),
            "script" => assert_eq!(alloc.read("script/local/told"), format!("{token}\n")),
            _ => assert_eq!(alloc.read("noop/secrets/app/env"), format!("T={token} {{{{ other }}}} $$")),
        }
        until_eq(|| names.map(|name| alloc.lines(name)), lines.clone());
    }
    alloc.await_renewals("noop", 1);
    assert_eq!(names.map(|name| alloc.lines(name)), lines);
    assert_eq!(alloc.read("script/local/told").lines().count(), 1);
    assert_eq!(
        names.map(|name| (alloc.events(name).len(), alloc.state(name)["Restarts"].as_u64())),
        [(1, Some(0)); 4]
    );

    // Each of Nomad's own signals arrives, and is explained once.
    let signals = || noisy.count_events("t", "type=Signaling");
    watch(|| (signals(), noisy.lines("t").len() - 1), |(sent, heard)| *sent >= 3 && sent == heard);
    assert_eq!(noisy.count_events("t", "has a change_mode, remove it"), 1);
}

e2e_spread!(a_mistake_fails_its_task_with_the_fix, v1_11_3, v1_7_7, v1_9_7);
fn a_mistake_fails_its_task_with_the_fix(setup: Setup) {
    let cluster = setup.start();
    let bystander = cluster.run("bystander", &[Task::signalled("t")]);
    let task = || Task::listener("t");
    let mistakes = [
        (task().consul("").identity(&IDENTITY.replace("file = true", "")), "file = true"),
        (task().consul("").anonymous(), "add this, with no filepath"),
        (task().identity(&IDENTITY.replace("ttl = \"20s\"", "")), "add ttl = \"1h\""),
        (
            task().consul("change_mode = \"signal\"\nchange_signal = \"SIGHOP\""),
            "use a name such as \"SIGHUP\"",
        ),
        (task().consul("change_mode = \"reload\""), "use one of \"restart\", \"signal\""),
        (
            task().consul("file {\ndestination = \"../x\"\ndata = \"\"\n}"),
            "use a path like \"secrets/app.env\"",
        ),
        (task().consul("auth_method = \"nope\""), "create it, or correct auth_method"),
        (Task::bare("t").config("command = \"/opt/none\""), "unveil_paths = [\"rx:/opt\"]"),
        (Task::bare("t").config("args = [\"x\"]"), "set command"),
    ];
    let groups: Vec<_> = mistakes
        .iter()
        .enumerate()
        .map(|(n, (task, _))| group(&format!("g{n}"), "", std::slice::from_ref(task)))
        .collect();
    for (alloc, (_, fix)) in
        cluster.allocs(&cluster.submit(&job("wrong", &groups)), groups.len()).iter().zip(&mistakes)
    {
        assert_says(&alloc.failure("t"), fix);
        assert_says(&run(cluster.cli("nomad").args(["alloc", "status", &alloc.id])), fix);
    }
    assert_eq!(bystander.await_lines("t", 1).len(), 1);
    until_eq(|| cluster.consul.our_tokens().len(), 1);
    assert_eq!((cluster.consul.owner(&bystander.token("t")), bystander.events("t")), ("t".into(), vec![]));

    let unkept = Task::listener("t").identity("name = \"consul_default\"\naud = [\"consul.io\"]");
    assert_says(&cluster.run("unkept", &[unkept]).await_event("t", "is not kept"), "file = true");
}

e2e!(a_process_is_run_signalled_and_stopped_as_nomad_asks);
fn a_process_is_run_signalled_and_stopped_as_nomad_asks(setup: Setup) {
    let cluster = setup.start();
    let artifact = Task::bare("t").anonymous().config("command = \"run.sh\"");
    let artifact = artifact.with("template {\ndestination = \"local/run.sh\"\ndata = \"#!/bin/sh\\necho out; echo err >/dev/stderr; exit 3\"\n}");
    let ended = cluster.run("ended", &[artifact]);
    assert_eq!(ended.exit("t")["exit_code"], "3");
    until_eq(
        || [ended.log("t", "stdout"), ended.log("t", "stderr")],
        ["out\n".to_owned(), "err\n".to_owned()],
    );

    let stubborn = Task::script(
        "t",
        "trap 'echo usr1' USR1; trap 'echo term' TERM; echo up; while :; do sleep 9 & wait; done",
    );
    let stubborn =
        cluster.run("stubborn", &[stubborn.with("kill_signal = \"SIGTERM\"\nkill_timeout = \"10s\"")]);
    stubborn.await_state("t", "running");
    stubborn.await_lines("t", 1);
    run(cluster.cli("nomad").args(["alloc", "signal", "-s", "SIGUSR1", &stubborn.id]));
    stubborn.await_lines("t", 2);
    cluster.stop_job("stubborn");
    assert_eq!(stubborn.exit("t")["signal"], "9");
    assert_eq!(stubborn.await_lines("t", 3), ["up", "usr1", "term"]);
    cluster.await_clean();

    assert_eq!(shell("stat -c '%a %U' /run/keeper-*.sock"), "600 root");
    assert_says(&cluster.keeper(&[]).1, "Usage:");
    assert_says(&cluster.log(), "[INFO]  client.driver_mgr.nomad-driver-keeper: keeper is ready");
}
