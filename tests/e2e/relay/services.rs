//! Services, checks and templates outlive the tokens that Nomad logged in for.

use std::collections::BTreeSet;
use std::fs;

use super::fixtures::*;
use crate::support::*;

const LEVELS: [&str; 2] = ["group", "task"];

#[track_caller]
fn await_health(cluster: &Cluster, job: &str, status: &str) {
    for level in LEVELS {
        until_eq(|| cluster.consul.health(&format!("{job}-{level}")), vec![status.to_owned(); 2]);
    }
}

#[track_caller]
fn launch_web<'a>(cluster: &'a Cluster, name: &str) -> Alloc<'a> {
    let alloc = cluster.launch(&web(name));
    await_health(cluster, name, "passing");
    alloc
}

/// The job `steady` goes on as if nothing had happened.
fn everything_follows(steady: &Alloc) {
    let cluster = steady.cluster;
    cluster.consul.set_greeting("again");
    steady.await_greeting("again");
    fs::write(steady.path("alloc/sick"), "").unwrap();
    await_health(cluster, "steady", "critical");
    until_eq(|| steady.read("t/local/peers"), "0".into());
    fs::remove_file(steady.path("alloc/sick")).unwrap();
    await_health(cluster, "steady", "passing");
    until_eq(|| steady.read("t/local/peers"), "1".into());
    steady.assert_never_restarted("t");
    assert_eq!(steady.lines("t"), ["start"]);

    // Nomad removes a task's service at a restart, and registers it with the token that it has always had.
    let created = || cluster.consul.get("catalog/service/steady-task")[0]["CreateIndex"].as_u64();
    let before = created();
    steady.restart("t");
    watch(created, |index| *index > before);
    await_health(cluster, "steady", "passing");
}

/// New jobs register. Then one stops, one fails and `steady` is drained, each right after `end_tokens`.
fn every_end_is_clean(cluster: &Cluster, end_tokens: impl Fn()) {
    let [_, failing] = ["stopped", "failing"].map(|name| launch_web(cluster, name));
    let await_gone =
        |job: &str| watch(|| cluster.consul.services(), |all| !all.iter().any(|name| name.starts_with(job)));

    end_tokens();
    cluster.stop_job("stopped");
    await_gone("stopped");

    end_tokens();
    fs::write(failing.path("alloc/fail"), "").unwrap();
    assert_says(&failing.failure("t"), "Exit Code: 1");
    await_gone("failing");
    until_eq(|| cluster.consul.services(), BTreeSet::from(LEVELS.map(|level| format!("steady-{level}"))));

    let drain = format!("node/{}/drain", string(&cluster.node()["ID"]));
    end_tokens();
    cluster.nomad("POST", &drain, json!({"DrainSpec": {"Deadline": -1}}));
    cluster.await_no_trace();
}

e2e_spread!(jobs_outlive_the_deletion_of_every_token, v1_11_3, v1_7_7, v1_9_7);
fn jobs_outlive_the_deletion_of_every_token(setup: Setup) {
    let cluster = setup.relay("").behind_consul_client().start_relayed();
    let steady = launch_web(&cluster, "steady");
    let owners = ["t", "service:steady-group", "service:steady-task"];
    let first = owners.map(|owner| steady.live_token(owner));
    cluster.consul.delete_login_tokens();
    // The agent answers this from its cache of tokens.
    for token in &first {
        until_eq(|| Caller::direct(token).get("agent/services").status, 403);
    }
    everything_follows(&steady);
    every_end_is_clean(&cluster, || cluster.consul.delete_login_tokens());
}

e2e_spread!(jobs_outlive_an_auth_method_that_is_made_again, v1_9_7, v1_7_7, v1_11_3);
fn jobs_outlive_an_auth_method_that_is_made_again(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let steady = launch_web(&cluster, "steady");
    let remake = || {
        cluster.consul.must("DELETE", "acl/auth-method/nomad-workloads", Json::Null);
        assert_eq!(cluster.consul.login_tokens(), [""; 0]);
        cluster.trust_nomad(json!({}));
    };
    remake();
    everything_follows(&steady);
    every_end_is_clean(&cluster, remake);
}

e2e_spread!(jobs_outlive_a_snapshot_from_before_their_logins, v1_7_7, v1_9_7, v1_11_3);
fn jobs_outlive_a_snapshot_from_before_their_logins(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let snapshot = cluster.consul.save_snapshot();
    let steady = launch_web(&cluster, "steady");
    cluster.consul.restore_snapshot(&snapshot);
    assert_eq!(cluster.consul.token(&steady.token("t")), None);
    everything_follows(&steady);
    every_end_is_clean(&cluster, || cluster.consul.restore_snapshot(&snapshot));
}

e2e_spread!(jobs_outlive_three_rotations_of_expiring_tokens, v1_11_3, v1_7_7, v1_9_7);
fn jobs_outlive_three_rotations_of_expiring_tokens(setup: Setup) {
    let cluster = setup.relay("").start_relayed();
    let mut method = cluster.consul.get("acl/auth-method/nomad-workloads");
    method["MaxTokenTTL"] = json!("1m");
    cluster.consul.must("PUT", "acl/auth-method/nomad-workloads", method);
    let steady = launch_web(&cluster, "steady");
    let as_task = Caller::relayed(&steady.token("t"));
    let owners = ["t", "service:steady-group", "service:steady-task"];
    for _ in 0..3 {
        let old = owners.map(|owner| steady.live_token(owner));
        until(|| {
            assert_eq!(as_task.get("kv/app/greeting").status, 200);
            assert_eq!(cluster.consul.services().len(), 2);
            std::thread::sleep(std::time::Duration::from_secs(1));
            owners.iter().zip(&old).all(|(owner, old)| steady.live_token(owner) != *old)
        });
    }
    assert_eq!(cluster.consul.token(&steady.token("t")), None);
    everything_follows(&steady);
    every_end_is_clean(&cluster, || cluster.consul.delete_login_tokens());
}
