//! When a change of token restarts a task, and what the catalog shows meanwhile.

use super::fixtures::*;
use crate::support::*;

fn batch_job(name: &str, kind: &str, task: Task) -> String {
    let group =
        format!("group \"g\" {{\nrestart {{ attempts = 0 }}\nreschedule {{ attempts = 0 }}\n{task}}}\n");
    format!("job {name:?} {{\ntype = \"batch\"\n{kind}\n{group}}}\n")
}

fn endpoint_hints(alloc: &Alloc) -> usize {
    alloc.events("t").iter().filter(|event| event.contains("endpoint")).count()
}

e2e!(a_batch_job_that_outlasts_its_token_finishes_once);
fn a_batch_job_that_outlasts_its_token_finishes_once(setup: Setup) {
    let cluster = setup.empty();
    cluster.start("consul");
    cluster.start("nomad");
    cluster.auth_method("nomad-workloads", json!({"MaxTokenTTL": "1m"}));
    let reports = cluster.consul.policy("reports", "key_prefix \"reports/\" { policy = \"write\" }");
    cluster.consul.role("report-report", &reports);
    // Only this test's namespace sees the mount.
    shell("mount -t tmpfs -o mode=755 tmpfs /usr/local/sbin && cp $CONSUL_BIN /usr/local/sbin/consul");
    cluster.submit(&std::fs::read_to_string(project("plugin-spec/jobs/batch.nomad.hcl")).unwrap());

    let work = || Task::script("t", "echo start; sleep 75; echo done").jwt_ttl("1h");
    cluster.submit(&batch_job("dispatched", "parameterized {}", work()));
    let dispatched = cluster.nomad("POST", "job/dispatched/dispatch", json!({}));
    // Its own time is far off, so only the forced run happens.
    cluster.submit(&batch_job("periodic", "periodic { crons = [\"0 0 1 1 * 2099\"] }", work()));
    let forced = cluster.nomad("POST", "job/periodic/periodic/force", json!({}));
    let periodic = cluster.nomad("GET", &format!("evaluation/{}", string(&forced["EvalID"])), Json::Null);

    for job in [string(&dispatched["DispatchedJobID"]), string(&periodic["JobID"])] {
        let alloc = cluster.allocs(&job, 1).remove(0);
        alloc.await_lines("t", 1);
        assert_eq!(alloc.await_lines("t", 2), ["start", "done"], "{job}");
        assert_eq!(alloc.exit("t")["exit_code"], "0", "{job}");
        assert_eq!(endpoint_hints(&alloc), 0, "{job}");
    }
    let with_endpoint = cluster.allocs("report", 1).remove(0);
    assert_eq!(with_endpoint.exit("report")["exit_code"], "0");
    assert_eq!(with_endpoint.await_lines("report", 2), ["working", "Success! Data written to: reports/last"]);
    cluster.await_clean();
}

e2e!(a_task_that_expiries_will_restart_is_told_so_once);
fn a_task_that_expiries_will_restart_is_told_so_once(setup: Setup) {
    let cluster = setup.start();
    let expiring = cluster.expiring_method();
    let start = |name: &str, options: &str| {
        let alloc = cluster.run(name, &[idle("t", options)]);
        alloc.await_lines("t", 1);
        alloc
    };
    let lasting = start("lasting", "");
    let chosen = start("chosen", &format!("{expiring}\nchange_mode = \"restart\""));
    let with_endpoint = start("socket", &format!("{expiring}\n{SOCKET}"));
    let unaware = start("unaware", &format!("{expiring}\nsplay = \"0s\""));

    assert_says(&unaware.await_event("t", "endpoint"), "restarted about every");
    unaware.revoke("t");
    unaware.await_lines("t", 2);
    assert_eq!([&unaware, &lasting, &chosen, &with_endpoint].map(endpoint_hints), [1, 0, 0, 0]);
}

e2e!(services_leave_the_catalog_for_a_restart);
fn services_leave_the_catalog_for_a_restart(setup: Setup) {
    let cluster = setup.start();
    // At the signal it prints its own entries in the catalog, and then waits for the test.
    let script = r#"stop() {
          curl -sS -H "X-Consul-Token: $CONSUL_HTTP_TOKEN" 127.0.0.1:8500/v1/catalog/service/t; echo
          until test -e /local/go; do sleep 0.1; done; exit
        }
        trap stop INT; echo start; sleep 999 & wait"#;
    let options =
        "change_mode = \"restart\"\nsplay = \"0s\"\nkill_timeout = \"2m\"\nservice { name = \"t\" }";
    let alloc = cluster.run("web", &[Task::script("t", script).jwt_ttl("1h").consul(options)]);
    alloc.await_lines("t", 1);
    until_eq(|| cluster.consul.instances("t"), 1);

    std::thread::scope(|scope| {
        scope.spawn(|| cluster.keeper(&["rotate", &alloc.id]));
        assert_eq!(alloc.await_lines("t", 2)[..2], ["start", "[]"]);
        assert_eq!(cluster.consul.instances("t"), 0);
        std::fs::write(alloc.path("t/local/go"), "").unwrap();
    });
    until(|| alloc.lines("t").iter().filter(|line| *line == "start").count() == 2);
    until_eq(|| cluster.consul.instances("t"), 1);
}
