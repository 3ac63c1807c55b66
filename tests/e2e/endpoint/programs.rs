//! The example jobs, with the real programs, through every fault that changes a token or the daemon.

use std::fs;
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::time::Duration;

use super::fixtures::*;
use super::probe::{Probe, answers};
use crate::support::*;

const PROGRAM_PERIOD: Duration = Duration::from_millis(100);
const CLIENT_PORT: u16 = 8700;
const BACKEND_PORT: u16 = 8701;

e2e!(real_programs_notice_no_expiry_revocation_upgrade_or_agent_restart);
fn real_programs_notice_no_expiry_revocation_upgrade_or_agent_restart(setup: Setup) {
    let cluster = start_cluster(setup);
    let examples = Examples::run(&cluster);
    let client = run_idle(&cluster, "client", SOCKET);
    let tcp_client = run_idle(&cluster, "tcp", &at_port(CLIENT_PORT));
    examples.await_discovery("first");

    let mut probes = vec![probe_traefik(&examples.traefik), probe_prometheus(&examples.prometheus)];
    probes.extend(probe_patroni(&examples.patroni));
    probes.push(probe_lock("lock", &examples.lock));
    probes.push(probe_lock("lock-docker", &examples.lock_docker));
    probes.extend(probe_as_clients(&client, &tcp_client));
    let before = examples.processes_and_leaders();

    let endpoint = Endpoint::of(&client, "client");
    let survive = |name: &str, fault: &dyn Fn()| {
        let parked = endpoint.park("client/greeting", 1).remove(0);
        // A program that can no longer ask Consul goes on with what it knows, so give it something new to learn.
        examples.await_discovery(&format!("before-{name}"));
        fault();
        let greeting = json!(format!("hello after {name}"));
        cluster.consul.must("PUT", "kv/client/greeting", greeting.clone());
        assert_eq!(read_reply(parked), (200, greeting.to_string()));
    };
    for round in 0..scaled(1, 3) {
        survive(&format!("expiry-{round}"), &|| await_successors(&cluster, &live_accessors(&cluster)));
    }
    survive("revocation", &|| {
        let accessors = live_accessors(&cluster);
        cluster.consul.delete_login_tokens();
        await_successors(&cluster, &accessors);
    });
    survive("upgrade", &|| cluster.switch_release());
    survive("agent-restart", &|| {
        cluster.restart_agent("INT");
        for (alloc, task) in examples.tasks() {
            until(|| alloc.runs_commands(task));
        }
    });
    examples.await_discovery("last");

    assert_eq!(Vec::from_iter(probes.into_iter().flat_map(Probe::finish)), [""; 0]);
    assert_eq!(examples.processes_and_leaders(), before);
    for (alloc, task) in examples.tasks() {
        alloc.assert_never_restarted(task);
        let log = alloc.log(task, "stdout") + &alloc.log(task, "stderr");
        let refusals = ["ACL not found", "Permission denied", "response code", "keeper:"];
        assert_eq!(log.lines().find(|line| refusals.iter().any(|text| line.contains(text))), None, "{task}");
    }
    // Patroni registered these itself, with tokens that are long dead.
    until_eq(|| cluster.consul.health("db"), vec!["passing".to_owned(); 2]);
}

/// Its tasks find the programs on `PATH`, and its tokens live for the shortest time that Consul allows.
fn start_cluster(setup: Setup) -> Cluster {
    let consul = std::env::var("CONSUL_BIN").unwrap();
    // Only this test's namespace sees the mounts.
    shell(&format!("mount -t tmpfs -o mode=755 tmpfs /usr/local/sbin && cp {consul} /usr/local/sbin/consul"));
    for name in ["traefik", "prometheus", "postgresql", "patroni"] {
        let installed = run(Command::new(project("scripts/programs")).arg(name));
        let dir = format!("/run/programs/{name}");
        shell(&format!(
            "mkdir -p {dir} && mount --bind {installed} {dir} && ln -s {dir}/bin/* /usr/local/sbin"
        ));
    }
    let cluster = setup
        .plugin("unveil_paths = [\"rx:/run/programs\"]")
        .file("nomad.d/trace.hcl", "log_level = \"debug\"")
        .empty();
    for agent in ["docker", "consul", "nomad"] {
        cluster.start(agent);
    }
    cluster.script("image", &[&consul]);
    cluster.auth_method("nomad-workloads", json!({"MaxTokenTTL": "1m"}));

    // What the head of each example asks for.
    let grant = |role: &str, rights: &[(&str, &str, &str)]| {
        let rules =
            rights.iter().map(|(kind, name, level)| format!("{kind} {name:?} {{ policy = {level:?} }}\n"));
        cluster.consul.role(role, &cluster.consul.policy(role, &String::from_iter(rules)));
    };
    let services = ("service_prefix", "", "read");
    let nodes = ("node_prefix", "", "read");
    let agents = ("agent_prefix", "", "read");
    let sessions = ("session_prefix", "", "write");
    grant("traefik-traefik", &[services, nodes]);
    grant("prometheus-prometheus", &[services, nodes, agents]);
    grant("patroni-patroni", &[("key_prefix", "service/db/", "write"), ("service", "db", "write"), sessions]);
    for role in ["lock-worker", "lock-docker-worker"] {
        grant(role, &[("key_prefix", "locks/", "write"), sessions, agents]);
    }
    cluster
}

struct Examples<'a> {
    cluster: &'a Cluster,
    traefik: Alloc<'a>,
    prometheus: Alloc<'a>,
    patroni: Vec<Alloc<'a>>,
    lock: Vec<Alloc<'a>>,
    lock_docker: Vec<Alloc<'a>>,
}

impl<'a> Examples<'a> {
    fn run(cluster: &'a Cluster) -> Self {
        let submit = |name: &str, count| {
            let hcl = fs::read_to_string(project(&format!("plugin-spec/jobs/{name}.nomad.hcl"))).unwrap();
            cluster.allocs(&cluster.submit(&hcl.replace("hashicorp/consul:1.22", "consul:keeper")), count)
        };
        let examples = Self {
            cluster,
            patroni: submit("patroni", 2),
            traefik: submit("traefik", 1).remove(0),
            prometheus: submit("prometheus", 1).remove(0),
            lock: submit("lock", 2),
            lock_docker: submit("lock-docker", 2),
        };
        // What Traefik routes to, and Prometheus scrapes.
        shell("mkdir /run/backend && echo 'answer 42' > /run/backend/metrics");
        shell(&format!("busybox httpd -p 127.0.0.1:{BACKEND_PORT} -h /run/backend >/dev/null 2>&1"));
        for (alloc, task) in examples.tasks() {
            alloc.await_state(task, "running");
        }
        examples
    }

    fn tasks(&self) -> Vec<(&Alloc<'a>, &'static str)> {
        let mut tasks = vec![(&self.traefik, "traefik"), (&self.prometheus, "prometheus")];
        tasks.extend(self.patroni.iter().map(|alloc| (alloc, "patroni")));
        tasks.extend(self.lock.iter().chain(&self.lock_docker).map(|alloc| (alloc, "worker")));
        tasks
    }

    /// Registers a service, and waits until Traefik routes to it and Prometheus has it as a target.
    fn await_discovery(&self, service: &str) {
        let tags = ["traefik.enable=true", "metrics"];
        let entry = json!({"Name": service, "Address": "127.0.0.1", "Port": BACKEND_PORT, "Tags": tags});
        self.cluster.consul.must("PUT", "agent/service/register", entry);
        let (traefik, prometheus) = (url(&self.traefik, "http"), url(&self.prometheus, "http"));
        watch(|| routes(&traefik, service), Result::is_ok).unwrap();
        watch(|| has_target(&prometheus, service), Result::is_ok).unwrap();
    }

    /// Whatever a restart or an election would change.
    fn processes_and_leaders(&self) -> Json {
        let programs = ["traefik --", "prometheus --", "-m patroni", "consul lock", "sleep 86400"];
        let pids = programs.map(|program| {
            let pids = processes(|line| line.contains(program));
            assert!(!pids.is_empty(), "{program} does not run");
            (program, pids)
        });
        let locks = ["service/db/leader", "locks/lock/.lock", "locks/lock-docker/.lock"].map(|key| {
            let lock = &self.cluster.consul.get(&format!("kv/{key}"))[0];
            json!([key, lock["Session"], lock["LockIndex"]])
        });
        let servers = self
            .patroni
            .iter()
            .map(|alloc| alloc.read("alloc/data/postgres/postmaster.pid").lines().next().unwrap().to_owned());
        json!({"pids": pids, "servers": Vec::from_iter(servers), "locks": locks})
    }
}

fn url(alloc: &Alloc, port_label: &str) -> String {
    let placed = alloc.cluster.nomad("GET", &format!("allocation/{}", alloc.id), Json::Null);
    let ports = &placed["AllocatedResources"]["Shared"]["Ports"];
    let port = items(ports).find(|port| port["Label"] == port_label).unwrap();
    format!("http://127.0.0.1:{}", port["Value"])
}

fn routes(traefik: &str, service: &str) -> Result<(), String> {
    answers(http().get(format!("{traefik}/metrics")).header("Host", service), "answer 42")
}

fn has_target(prometheus: &str, service: &str) -> Result<(), String> {
    answers(http().get(format!("{prometheus}/api/v1/targets")), &format!("\"job\":{service:?}"))
}

fn probe_traefik(alloc: &Alloc) -> Probe {
    let traefik = url(alloc, "http");
    Probe::start("Traefik", PROGRAM_PERIOD, move || routes(&traefik, "first"))
}

fn probe_prometheus(alloc: &Alloc) -> Probe {
    let prometheus = url(alloc, "http");
    Probe::start("Prometheus", PROGRAM_PERIOD, move || has_target(&prometheus, "first"))
}

/// Each member must keep the role that it has at first.
fn probe_patroni(members: &[Alloc]) -> [Probe; 2] {
    let has_role = |member: &str, role: &str| answers(http().get(format!("{member}/{role}")), "running");
    let members = Vec::from_iter(members.iter().map(|alloc| url(alloc, "api")));
    ["primary", "replica"].map(|role| {
        let member = until_some(|| members.iter().find(|member| has_role(member, role).is_ok())).clone();
        Probe::start(&format!("Patroni's {role}"), PROGRAM_PERIOD, move || has_role(&member, role))
    })
}

/// The first session must keep the lock, and only one replica may ever begin to work.
fn probe_lock(job: &str, replicas: &[Alloc]) -> Probe {
    let consul = replicas[0].cluster.consul.clone();
    let key = format!("kv/locks/{job}/.lock");
    let holder = move || string(&consul.call("GET", &key, &consul.root_token, Json::Null).1[0]["Session"]);
    let first_holder = watch(&holder, |session| !session.is_empty());
    let logs = Vec::from_iter(replicas.iter().map(|alloc| alloc.path("alloc/logs/worker.stdout.0")));
    Probe::start(job, PROGRAM_PERIOD, move || {
        let session = holder();
        let printed = String::from_iter(logs.iter().map(|log| fs::read_to_string(log).unwrap_or_default()));
        if session == first_holder && printed == "leading\n" {
            Ok(())
        } else {
            Err(format!("session {session:?} has the lock, and the replicas printed {printed:?}"))
        }
    })
}

/// Two clients connect anew for each call, which would show a moment without a listener. The third keeps its
/// connection, which would show one that is closed under a request.
fn probe_as_clients(on_socket: &Alloc, on_port: &Alloc) -> [Probe; 3] {
    let is_greeting = |(status, body): (u16, String)| {
        if status == 200 && body.contains("hello") { Ok(()) } else { Err(format!("{status}: {body}")) }
    };
    let endpoint = Endpoint::of(on_socket, "client");
    let call_socket = move || is_greeting(read_reply(endpoint.send("GET", "/v1/kv/client/greeting?raw", "")));
    let greeting = format!("http://127.0.0.1:{CLIENT_PORT}/v1/kv/tcp/greeting?raw");
    let key = on_port.token("tcp");
    let call_again = move || answers(http().get(&greeting).header("X-Consul-Token", &key), "hello");
    let request = head("GET", "/v1/kv/tcp/greeting?raw", &on_port.token("tcp"), "");
    let call_port = move || {
        let mut stream = TcpStream::connect(("127.0.0.1", CLIENT_PORT)).map_err(|error| error.to_string())?;
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(request.as_bytes()).map_err(|error| error.to_string())?;
        is_greeting(read_reply(stream))
    };
    // Three clients at full speed would take a core from the other tests.
    let period = Duration::from_millis(scaled(25, 5) as u64);
    [
        Probe::start("socket client", Duration::from_millis(5), call_socket),
        Probe::start("TCP client", period, call_port),
        Probe::start("keep-alive client", period, call_again),
    ]
}

/// Of the tokens that the examples' eight tasks and the two clients use now.
fn live_accessors(cluster: &Cluster) -> Vec<String> {
    let accessors = || {
        let status = cluster.status();
        Vec::from_iter(
            items(&status["tokens"]).filter_map(|token| token["accessor"].as_str().map(String::from)),
        )
    };
    watch(accessors, |accessors| accessors.len() == 10)
}

/// Waits until each of these tokens has been replaced, and Consul no longer accepts it.
fn await_successors(cluster: &Cluster, accessors: &[String]) {
    let consul = &cluster.consul;
    for accessor in accessors {
        until_eq(
            || consul.call("GET", &format!("acl/token/{accessor}"), &consul.root_token, Json::Null).0,
            403,
        );
    }
    watch(|| live_accessors(cluster), |live| live.iter().all(|accessor| !accessors.contains(accessor)));
}
