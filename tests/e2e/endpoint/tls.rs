//! Endpoints in front of a Consul that demands a client certificate.

use super::fixtures::*;
use crate::relay::fixtures::tls::CLIENT_OPTIONS;
use crate::support::*;

fn with_mutual_tls(setup: Setup) -> Setup {
    setup.with_tls().plugin(&format!("consul {{\naddress = \"https://127.0.0.1:8501\"\n{CLIENT_OPTIONS}\n}}"))
}

fn connections_to(cluster: &Cluster, port: u16) -> usize {
    let mark = format!("pid={},", cluster.daemon_pid());
    shell(&format!("ss -Htnp state established 'dport = :{port}'")).matches(&mark).count()
}

e2e!(a_bridged_container_with_no_certificate_reads_a_key);
fn a_bridged_container_with_no_certificate_reads_a_key(setup: Setup) {
    let cluster = with_mutual_tls(setup).start_with_docker();
    let curl = "curl -sS --noproxy '*' --cacert /run/tls/ca.pem https://127.0.0.1:8501/v1/status/leader";
    shell(&format!("{curl} --cert /run/tls/cert.pem --key /run/tls/key.pem"));
    shell(&format!("! {curl}"));

    grant_keys(&cluster, "app", "t");
    let tasks = [Task::companion(&["t"]).consul(&at_port(8500)), container("t")];
    let alloc = cluster.run_group("app", "network { mode = \"bridge\" }", &tasks);
    alloc.await_lines("t", 1);
    let read = || run_inside(&alloc, "t", &wget("$CONSUL_HTTP_TOKEN", "kv/t/greeting?raw"));
    assert_eq!(run_inside(&alloc, "t", "echo $CONSUL_HTTP_ADDR"), "http://127.0.0.1:8500");
    assert_eq!(read(), "\"hello\"");

    // The next daemon has to find its way into the group's network again.
    cluster.kill_daemon();
    revoke(&alloc, "t");
    assert_eq!(read(), "\"hello\"");
    assert_eq!(connections_to(&cluster, 8500), 0);
    alloc.assert_never_restarted("t");
    cluster.stop_job("app");
    cluster.await_clean();
}

e2e!(blocking_queries_share_a_few_connections);
fn blocking_queries_share_a_few_connections(setup: Setup) {
    allow_many_connections();
    let cluster = with_mutual_tls(setup).start();
    let endpoint = Endpoint::of(&run_idle(&cluster, "t", SOCKET), "t");
    // Consul has a goroutine for each query that it holds.
    let goroutines = || {
        let stats = cluster.consul.get("agent/self")["Stats"].clone();
        string(&stats["runtime"]["goroutines"]).parse::<usize>().unwrap()
    };
    let count = 1000;
    let queries = endpoint.park("t/greeting", count);
    watch(goroutines, |goroutines| *goroutines > count);

    let connections = connections_to(&cluster, 8501);
    println!("{count} blocking queries took {connections} connections");
    assert!((1..=16).contains(&connections));
    cluster.consul.must("PUT", "kv/t/greeting", json!(1));
    for query in queries {
        assert_eq!(read_reply(query), (200, "1".into()));
    }
}
