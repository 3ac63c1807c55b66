//! Replacing the daemon under load, and coming from the last release.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::support::*;

/// Sends each task in turn a signal, and waits for it to arrive, until `is_over`.
fn keep_signalling(allocs: &[Alloc], sent: &[AtomicUsize], is_over: &AtomicBool) {
    for (alloc, sent) in allocs.iter().zip(sent).cycle().take_while(|_| !is_over.load(Relaxed)) {
        let heard = alloc.notices("t");
        let path = format!("client/allocation/{}/signal", alloc.id);
        alloc.cluster.nomad("POST", &path, json!({"Task": "t", "Signal": "SIGHUP"}));
        sent.fetch_add(1, Relaxed);
        until(|| alloc.notices("t") > heard);
    }
}

/// Returns how many it has dispatched.
fn keep_dispatching(cluster: &Cluster, per_second: usize, is_over: &AtomicBool) -> usize {
    let (began, mut count) = (Instant::now(), 0);
    while !is_over.load(Relaxed) {
        cluster.nomad("POST", "job/batch/dispatch", json!({}));
        count += 1;
        std::thread::sleep(
            (Duration::from_secs(count as u64) / per_second as u32).saturating_sub(began.elapsed()),
        );
    }
    count
}

/// Sets the flag even when the test fails, so that the other threads end.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

e2e!(no_allocation_or_signal_is_lost_to_an_upgrade_or_a_crash);
fn no_allocation_or_signal_is_lost_to_an_upgrade_or_a_crash(setup: Setup) {
    let cluster = setup.driver_logs().file("nomad.d/trace.hcl", "").start();
    let allocs = cluster.run_many("steady", 30, Task::signalled("t").jwt_ttl("1h"));
    allocs.iter().for_each(|alloc| _ = alloc.await_state("t", "running"));
    let task = Task::script("t", "test -s /secrets/consul_token && echo ran").jwt_ttl("1h");
    let batch = job("batch", &[group("g", "", &[task])]).replace("update { max_parallel = 0 }", "");
    cluster.submit(&batch.replacen('\n', "\ntype = \"batch\"\nparameterized {}\n", 1));

    let (plugin, sent) = (cluster.plugin_pid(), Vec::from_iter(allocs.iter().map(|_| AtomicUsize::new(0))));
    let under_load = |count: usize, upheaval: &dyn Fn()| {
        let is_over = AtomicBool::new(false);
        std::thread::scope(|scope| {
            let (allocs, sent, is_over) = (&allocs, &sent, &is_over);
            let dispatching = scope.spawn(|| keep_dispatching(&cluster, scaled(3, 10), is_over));
            for (allocs, sent) in allocs.chunks(15).zip(sent.chunks(15)) {
                scope.spawn(move || keep_signalling(allocs, sent, is_over));
            }
            let guard = SetOnDrop(is_over);
            (0..count).for_each(|_| upheaval());
            drop(guard);
            dispatching.join().unwrap()
        })
    };
    let signals = || Vec::from_iter(sent.iter().map(|sent| sent.load(Relaxed)));
    let heard = || Vec::from_iter(allocs.iter().map(|alloc| alloc.notices("t")));

    let (upgrades, kills) = (scaled(10, 100), scaled(4, 20));
    let mut dispatched = under_load(upgrades, &|| cluster.switch_release());
    assert_eq!(heard(), signals(), "an upgrade lost or repeated a signal");
    dispatched += under_load(kills, &|| {
        let before: usize = signals().iter().sum();
        until(|| signals().iter().sum::<usize>() > before + 20);
        cluster.kill_daemon_now(cluster.daemon_pid());
    });
    let repeated = heard().iter().zip(signals()).map(|(heard, sent)| heard - sent).sum::<usize>();
    assert!(repeated <= 2 * kills, "{repeated} signals were repeated");

    let children = || {
        let all = cluster.nomad("GET", "allocations?task_states=false", Json::Null);
        let children = items(&all).filter(|alloc| string(&alloc["JobID"]).starts_with("batch/"));
        Vec::from_iter(children.map(|alloc| (string(&alloc["ID"]), string(&alloc["ClientStatus"]))))
    };
    let is_over = |(_, status): &(String, String)| status != "pending" && status != "running";
    until_none_left(|| dispatched.saturating_sub(children().iter().filter(|child| is_over(child)).count()));
    for (id, status) in watch(children, |all| all.len() == dispatched && all.iter().all(is_over)) {
        let child = Alloc { id, cluster: &cluster };
        assert!(
            status == "complete" && child.lines("t") == ["ran"],
            "{:?} {:#}",
            child.lines("t"),
            child.state("t")
        );
    }
    assert!(
        allocs
            .iter()
            .all(|alloc| alloc.state("t")["State"] == "running" && alloc.state("t")["Restarts"] == 0)
    );
    assert_eq!(cluster.plugin_pid(), plugin);
    let signals: usize = signals().iter().sum();
    println!(
        "{upgrades} upgrades, {kills} kills, {dispatched} dispatches, {signals} signals, {repeated} repeated"
    );
}

e2e!(the_last_release_gives_way_under_running_tasks, v1_7_7, v1_11_3);
fn the_last_release_gives_way_under_running_tasks(setup: Setup) {
    let cluster = setup.empty();
    cluster.install(&last_release());
    cluster.script("up", &[]);
    let file = "file {\ndestination = \"secrets/app\"\ndata = \"T={{token}}\"\n}";
    // To a file too, because Nomad's log collector can lose the first lines of a task that it restarts at once.
    let script = "echo start $CONSUL_HTTP_TOKEN | tee local/start; exec sleep 1000";
    let served =
        |name| Task::script(name, script).driver("raw_exec").served("env = true\nchange_mode = \"restart\"");
    let tasks = [
        Task::listener("signal").on_hup(&format!("service {{ name = \"signal\" }}\n{file}")),
        Task::listener("restart").consul("splay = \"0s\""),
        Task::companion(&["served"]),
        served("served"),
    ];
    let alloc = cluster.run("old", &tasks);
    // This one has no JWT yet, and so no record of its own in format 1.
    let blocker = Task::script("blocker", "until test -e local/go; do sleep 0.1; done").anonymous();
    let waiting =
        cluster.run("waiting", &[Task::companion(&["t"]), blocker.lifecycle("prestart", false), served("t")]);
    waiting.await_state("keeper", "running");
    waiting.await_state("blocker", "running");
    let names = ["signal", "restart", "served"];
    names.iter().for_each(|name| _ = (alloc.await_state(name, "running"), alloc.await_lines(name, 1)));
    until_eq(|| cluster.consul.instances("signal"), 1);
    let seen = || {
        let entry = cluster.consul.get("catalog/service/signal")[0]["CreateIndex"].clone();
        (
            names.map(|name| (alloc.token(name), alloc.lines(name))),
            ["signal", "restart"].map(|name| alloc.pid(name)),
            entry,
        )
    };
    let before = seen();
    assert_says(&run(cluster.cli(&last_release()).arg("status")), "keeper 0.1.0");

    cluster.install(KEEPER);
    until(|| cluster.status()["has_agent"] == true && alloc.runs_commands("signal"));
    alloc.await_renewals("signal", 1);
    assert_eq!(seen(), before);
    assert!(names.iter().all(|name| alloc.events(name).is_empty() && alloc.status(name)["state"] == "ok"));

    for (name, word) in [("signal", "hup"), ("restart", "start")] {
        let token = alloc.revoke(name);
        let line = alloc.await_lines(name, 2).remove(1);
        assert!(line.starts_with(word) && line.ends_with(&token), "{line}");
    }
    let token = alloc.revoke("served");
    until(|| alloc.read("served/local/start").contains(&token));
    assert_eq!(alloc.read("signal/secrets/app"), format!("T={}", alloc.token("signal")));
    std::fs::write(waiting.path("blocker/local/go"), "").unwrap();
    assert_says(&waiting.await_lines("t", 1)[0], &waiting.next_token("t", ""));

    let mut downgrade = std::process::Command::new(last_release());
    downgrade.args([
        "install",
        "--plugin-dir",
        &cluster.path("plugins"),
        "--state-dir",
        &cluster.path("keeper"),
    ]);
    assert_says(&text(&downgrade.output().unwrap()), "has format 2");
    ["old", "waiting"].iter().for_each(|job| cluster.stop_job(job));
    until_eq(|| cluster.consul.instances("signal"), 0);
    cluster.await_clean();
}

e2e!(an_upgrade_that_does_not_start_is_taken_back);
fn an_upgrade_that_does_not_start_is_taken_back(setup: Setup) {
    let cluster = setup.start();
    // With no record in the way, the last release passes the trial. But it has no daemon.
    cluster.install(&last_release());
    watch(
        || string(&cluster.status()["upgrade_refused"]),
        |refusal| refusal.contains("the daemon did not start"),
    );
    cluster.run("after", &[Task::listener("t")]).await_lines("t", 1);
}
