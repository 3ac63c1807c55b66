//! keeper beside `raw_exec`, in one cluster. `scripts/bench` runs it, and `docs/benchmarks.md` has the method.

#[path = "../../tests/e2e/support/mod.rs"]
#[expect(unused, reason = "the tests use the rest")]
mod support;

mod crowd;
mod measure;
mod proxies;
mod relay;
mod rivals;
mod sizes;

use support::*;

/// Restarts the agent with these options for the plugin, and these lines for itself.
fn configure(cluster: &Cluster, plugin: &str, agent: &str) {
    cluster.stop("nomad", "INT");
    let plugin = format!("metrics_address = \"127.0.0.1:9464\"\n{plugin}");
    cluster.setup().plugin(&plugin).file("nomad.d/bench.hcl", agent);
    cluster.start("nomad");
}

/// Stops every job, and has Nomad forget them.
fn clear(cluster: &Cluster) {
    for job in items(&cluster.nomad("GET", "jobs", Json::Null)) {
        cluster.stop_job(&string(&job["ID"]));
    }
    cluster.await_clean();
    until(|| {
        cluster.nomad("PUT", "system/gc", Json::Null);
        let _ = cluster.try_nomad("GET", "client/gc", Json::Null);
        shell(&format!("ls {}", cluster.path("nomad/alloc"))).is_empty()
    });
}

const DRIVER_LOGS: &str = "log_collection = \"driver\"";
const HTTPS: &str = "consul {\naddress = \"127.0.0.1:8501\"\nca_file = \"/run/tls/ca.pem\"\n\
    cert_file = \"/run/tls/cert.pem\"\nkey_file = \"/run/tls/key.pem\"\n}";
const STATISTICS: &str = "telemetry { publish_allocation_metrics = true }";

type Part = (&'static str, fn(&Cluster));

const PARTS: [Part; 12] = [
    ("memory", rivals::memory),
    ("proxy", proxies::all),
    ("start", rivals::start),
    ("logs", rivals::logs),
    ("exec", rivals::exec),
    ("stats", rivals::stats),
    ("relay", relay::all),
    ("sizes", sizes::all),
    ("revoke", crowd::fifty),
    ("crowd", crowd::five_hundred),
    ("idle", crowd::two_thousand),
    ("churn", crowd::short_lives),
];

fn main() {
    let wanted: Vec<String> = std::env::args().skip(1).collect();
    let names = PARTS.map(|(name, _)| name);
    assert!(wanted.iter().all(|part| names.contains(&&**part)), "the parts are {names:?}");
    shell("mkdir /run/c && mount --bind \"${KEEPER_BENCH_DIR:?run scripts/bench}\" /run/c");
    // Nomad keeps a connection open for each of its own logins, and would lock itself out.
    let setup = Setup::new().file("consul.d/limits.hcl", "limits { http_max_conns_per_client = 8000 }");
    let cluster = setup.file("nomad.d/trace.hcl", "").with_tls().start_with_docker();
    println!("| Measure | raw_exec, or the rival named | keeper | Times better |\n|---|---|---|---|");
    for (name, part) in PARTS {
        if wanted.is_empty() || wanted.iter().any(|part| part == name) {
            // So that no part counts memory that the one before it has left.
            cluster.kill_daemon();
            part(&cluster);
            clear(&cluster);
        }
    }
}
