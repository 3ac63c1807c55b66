//! The endpoint and the relay beside nginx and HAProxy, which add a token to each request as well.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{scope, sleep};
use std::time::Duration;

use reqwest::blocking::Client;

use crate::measure::*;
use crate::support::*;
use crate::{DRIVER_LOGS, HTTPS, clear, configure};

const RELAY: &str = "/run/c/keeper/relay/http.sock";
/// The key, its value's size, and how many requests make a sample.
const VALUES: [(&str, usize, usize); 2] = [("small", 100, 4000), ("large", 512 * 1024, 400)];
const STALLED_AFTER: Duration = Duration::from_secs(5);
const ROUNDS: usize = 3;
const PARKED_FOR_EACH_TASK: usize = 1000;
const TASKS_THAT_PARK: usize = 5;

/// One way to Consul.
struct Way {
    client: Client,
    url: String,
    token: String,
    /// The process that does the work.
    pid: u32,
}

impl Way {
    fn unix(socket: &str, token: &str, pid: u32) -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).unix_socket(socket).build().unwrap();
        Self { client, url: "http://consul".into(), token: token.into(), pid }
    }

    fn tcp(port: u16, token: &str, pid: u32) -> Self {
        let client = Client::builder().no_proxy().tls_certs_only([]).build().unwrap();
        Self { client, url: format!("http://127.0.0.1:{port}"), token: token.into(), pid }
    }

    /// Returns whether the whole value came.
    fn read(&self, key: &str, size: usize) -> bool {
        let request = self.client.get(format!("{}/v1/kv/{key}?raw", self.url)).timeout(STALLED_AFTER);
        let reply = request.header("X-Consul-Token", &self.token).send().unwrap();
        assert_eq!(reply.status(), 200);
        reply.bytes().is_ok_and(|body| body.len() == size)
    }

    fn time_small_read(&self) -> f64 {
        millis(|| assert!(self.read("small", VALUES[0].1)))
    }

    /// In microseconds of CPU for each request. Infinite if a reply stalled, as HAProxy's large ones can under TLS.
    fn cost(&self, (key, size, requests): (&str, usize, usize), connections: usize) -> f64 {
        let before = cpu_time(&[self.pid]);
        let is_whole = scope(|scope| {
            let client = |_| scope.spawn(|| (0..requests / connections).all(|_| self.read(key, size)));
            Vec::from_iter((0..connections).map(client)).into_iter().all(|client| client.join().unwrap())
        });
        let cost = (cpu_time(&[self.pid]) - before).as_secs_f64() * 1e6 / requests as f64;
        if is_whole { cost } else { f64::INFINITY }
    }

    /// The longest call, in milliseconds, of a client that calls without a pause while `event` goes on.
    fn longest_wait(&self, event: impl FnOnce()) -> f64 {
        let is_over = AtomicBool::new(false);
        scope(|scope| {
            let calls = scope.spawn(|| {
                let mut longest = 0.0;
                while !is_over.load(Relaxed) {
                    longest = self.time_small_read().max(longest);
                }
                longest
            });
            event();
            sleep(Duration::from_millis(200));
            is_over.store(true, Relaxed);
            calls.join().unwrap()
        })
    }
}

/// nginx or HAProxy: one process, with a pool of connections to Consul.
struct Rival {
    process: Child,
    socket: &'static str,
    port: u16,
}

impl Rival {
    fn nginx(token: &str, uses_tls: bool) -> Self {
        let (scheme, port) = if uses_tls { ("https", 8501) } else { ("http", 8500) };
        let temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
            .map(|name| format!("{name}_temp_path /run/nginx-{name};"))
            .concat();
        let config = format!(
            "daemon off; master_process off; pid /run/nginx.pid; events {{ worker_connections 16384; }}
            http {{
              access_log off; keepalive_requests 1000000; {temporary}
              upstream consul {{ server 127.0.0.1:{port}; keepalive 200; keepalive_requests 1000000; }}
              server {{
                listen unix:/run/nginx.sock backlog=4096; listen 127.0.0.1:18501 backlog=4096;
                location / {{
                  proxy_pass {scheme}://consul; proxy_http_version 1.1; proxy_read_timeout 11m;
                  proxy_max_temp_file_size 0;
                  proxy_set_header Connection \"\"; proxy_set_header X-Consul-Token {token};
                  proxy_ssl_certificate /run/tls/cert.pem; proxy_ssl_certificate_key /run/tls/key.pem;
                }}
              }}
            }}"
        );
        fs::write("/run/nginx.conf", config).unwrap();
        Self::start("NGINX_BIN", &["-e", "stderr", "-c", "/run/nginx.conf"], "/run/nginx.sock", 18501)
    }

    fn haproxy(token: &str, uses_tls: bool) -> Self {
        shell("cat /run/tls/cert.pem /run/tls/key.pem >/run/tls/both.pem");
        let server = if uses_tls { "8501 ssl crt /run/tls/both.pem ca-file /run/tls/ca.pem" } else { "8500" };
        let config = format!(
            "global\n nbthread 1\n maxconn 2000
            listen consul\n mode http\n timeout connect 5s\n timeout client 11m\n timeout server 11m
              bind /run/haproxy.sock\n bind 127.0.0.1:18502\n http-reuse always
              http-request set-header X-Consul-Token {token}\n server agent 127.0.0.1:{server}\n"
        );
        fs::write("/run/haproxy.cfg", config).unwrap();
        Self::start("HAPROXY_BIN", &["-f", "/run/haproxy.cfg"], "/run/haproxy.sock", 18502)
    }

    /// The floor: HAProxy reads nothing, and only copies the bytes. The client sends the token.
    fn byte_copy() -> Self {
        let config = "global\n nbthread 1\n maxconn 2000
            listen consul\n mode tcp\n timeout connect 5s\n timeout client 11m\n timeout server 11m
              bind /run/copy.sock\n bind 127.0.0.1:18503\n server agent 127.0.0.1:8500\n";
        fs::write("/run/copy.cfg", config).unwrap();
        Self::start("HAPROXY_BIN", &["-f", "/run/copy.cfg"], "/run/copy.sock", 18503)
    }

    fn start(variable: &str, args: &[&str], socket: &'static str, port: u16) -> Self {
        let _ = fs::remove_file(socket);
        let process = Command::new(std::env::var(variable).unwrap()).args(args).spawn().unwrap();
        until(|| UnixStream::connect(socket).is_ok());
        Self { process, socket, port }
    }

    fn way(&self, is_unix: bool) -> Way {
        let pid = self.process.id();
        if is_unix { Way::unix(self.socket, "key", pid) } else { Way::tcp(self.port, "key", pid) }
    }
}

impl Drop for Rival {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn all(cluster: &Cluster) {
    let readers = cluster.consul.policy("readers", "key_prefix \"\" { policy = \"read\" }");
    for (key, size, _) in VALUES {
        let put = http().put(format!("http://127.0.0.1:8500/v1/kv/{key}")).body(vec![b'x'; size]);
        assert!(
            put.header("X-Consul-Token", &cluster.consul.root_token).send().unwrap().status().is_success()
        );
    }
    for (protocol, options) in [("HTTP", ""), ("HTTPS", HTTPS)] {
        configure(
            cluster,
            &format!("{DRIVER_LOGS}\nrelay = true\nendpoint_connections = 1000\n{options}"),
            "",
        );
        let names = Vec::from_iter((0..TASKS_THAT_PARK).map(|number| format!("socket{number}")));
        let task = |name: &str, endpoint: &str| {
            cluster.consul.role(&format!("{protocol}-{name}"), &readers);
            Task::script(name, "exec sleep 9999").jwt_ttl("1h").consul(&format!("endpoint = {endpoint:?}"))
        };
        let mut tasks = Vec::from_iter(names.iter().map(|name| task(name, "socket")));
        tasks.push(task("tcp", "127.0.0.1:18500"));
        let alloc = cluster.run(protocol, &tasks);
        for name in names.iter().map(String::as_str).chain(["tcp"]) {
            alloc.await_state(name, "running");
        }

        // The rivals get a token like ours, so that Consul has the same work with each.
        let alias = log_in_at_relay(&alloc.read("tcp/secrets/nomad_consul.jwt"));
        let rivals = [Rival::nginx, Rival::haproxy].map(|start| start(&alias, protocol == "HTTPS"));
        let (daemon, socket) = (cluster.daemon_pid(), socket_of(&alloc, "socket0"));
        let over_unix = Way::unix(&socket, &alloc.token("socket0"), daemon);
        let over_tcp = Way::tcp(18500, &alloc.token("tcp"), daemon);
        let relay = Way::unix(RELAY, &alias, daemon);
        for (name, ours, is_unix) in [
            ("endpoint, unix", &over_unix, true),
            ("endpoint, TCP", &over_tcp, false),
            ("relay", &relay, true),
        ] {
            let [nginx, haproxy] = rivals.each_ref().map(|rival| rival.way(is_unix));
            compare_costs(&format!("{name}, {protocol}"), [&nginx, &haproxy, ours]);
        }
        if protocol == "HTTP" {
            floor(&alias);
            let direct = Way::tcp(8500, &alias, 0);
            added_latency(cluster, [&direct, &rivals[0].way(true), &rivals[1].way(true), &over_unix]);
        }
        waits(cluster, &alloc, &over_unix, protocol);
        if protocol == "HTTPS" {
            parked_queries(cluster, &alloc, &names, &rivals[0]);
        }
        let logout = relay.client.post("http://consul/v1/acl/logout").header("X-Consul-Token", &alias);
        assert!(logout.send().unwrap().status().is_success());
        clear(cluster);
    }
}

fn socket_of(alloc: &Alloc, task: &str) -> String {
    alloc.path(&format!("{task}/secrets/consul.sock")).display().to_string()
}

/// As Nomad does. Returns the token.
fn log_in_at_relay(jwt: &str) -> String {
    let meta = json!({"requested_by": "nomad_task_t"});
    let login = json!({"AuthMethod": "nomad-workloads", "BearerToken": jwt, "Meta": meta});
    let reply = Way::unix(RELAY, "", 0).client.post("http://consul/v1/acl/login").json(&login).send();
    string(&reply.unwrap().json::<Json>().unwrap()["SecretID"])
}

fn compare_costs(name: &str, ways: [&Way; 3]) {
    for value in VALUES {
        for connections in [1, 200] {
            let rounds = Vec::from_iter((0..ROUNDS).map(|_| ways.map(|way| way.cost(value, connections))));
            assert!(rounds.iter().all(|[_, _, ours]| ours.is_finite()), "a reply of ours stalled");
            let [nginx, haproxy, ours] =
                [0, 1, 2].map(|way| median(rounds.iter().map(|round| round[way]).collect()));
            println!(
                "| CPU a request: {name}, {} value, {connections} connections | nginx {nginx:.0} µs, \
                 HAProxy {haproxy:.0} µs | {ours:.0} µs | {:.2} |",
                value.0,
                nginx.min(haproxy) / ours
            );
        }
    }
}

fn floor(token: &str) {
    let copy = Rival::byte_copy();
    let way = Way::unix(copy.socket, token, copy.process.id());
    for value in VALUES {
        let [one, many] =
            [1, 200].map(|connections| median((0..ROUNDS).map(|_| way.cost(value, connections)).collect()));
        let measure = format!(
            "CPU a request to copy the bytes alone: unix, HTTP, {} value, 1 and 200 connections",
            value.0
        );
        state(&measure, &format!("{one:.0} µs, {many:.0} µs"));
    }
}

/// One client takes the ways in turn, the first of them straight to Consul.
fn added_latency(cluster: &Cluster, ways: [&Way; 4]) {
    let task = || Task::program("t", "/bin/sleep", &["9999"]).on_hup("").jwt_ttl("1h");
    let (mut samples, is_over) = ([const { Vec::new() }; 4], AtomicBool::new(false));
    scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                for (way, samples) in ways.iter().zip(&mut samples) {
                    samples.push(way.time_small_read());
                    sleep(Duration::from_millis(1));
                }
            }
        });
        for _ in 0..ROUNDS {
            let allocs = launch(cluster, 100, task()).allocs;
            let old = Vec::from_iter(allocs.iter().map(|alloc| alloc.token("t")));
            old.iter().for_each(|token| cluster.consul.revoke(token));
            allocs.iter().zip(&old).for_each(|(alloc, old)| _ = alloc.next_token("t", old));
        }
        is_over.store(true, Relaxed);
    });
    for percent in [50, 99] {
        let [direct, nginx, haproxy, ours] = samples.clone().map(|samples| percentile(samples, percent));
        let [nginx, haproxy, ours] = [nginx, haproxy, ours].map(|time| time - direct);
        println!(
            "| Added latency while 100 tasks start and rotate, percentile {percent}, beyond {direct:.2} ms | \
             nginx {nginx:.2} ms, HAProxy {haproxy:.2} ms | {ours:.2} ms | |"
        );
    }
}

fn waits(cluster: &Cluster, alloc: &Alloc, way: &Way, protocol: &str) {
    let accessor = || string(&alloc.status("socket0")["accessor"]);
    let revocation = |_| {
        // Revocations in quick succession are replaced at a slower pace.
        sleep(Duration::from_secs(5));
        let accessor = accessor();
        way.longest_wait(|| cluster.consul.delete_token(&accessor))
    };
    let wait = median((0..ROUNDS).map(revocation).collect());
    state(&format!("Longest wait of a call across a revocation, {protocol}"), &format!("{wait:.0} ms"));

    let upgrade = |_| {
        let daemon = cluster.daemon_pid().to_string();
        way.longest_wait(|| {
            cluster.install(&std::env::var("KEEPER_BIN").unwrap());
            until(|| fs::read_to_string(cluster.path("keeper/lock")).unwrap() != daemon);
        })
    };
    let wait = median((0..ROUNDS).map(upgrade).collect());
    state(&format!("Longest wait of a call across an upgrade, {protocol}"), &format!("{wait:.0} ms"));
}

fn parked_queries(cluster: &Cluster, alloc: &Alloc, tasks: &[String], nginx: &Rival) {
    let park = |socket: &str, token: &str| {
        let request = format!(
            "GET /v1/kv/small?index=999999999 HTTP/1.1\r\nHost: c\r\nX-Consul-Token: {token}\r\n\r\n"
        );
        let open = |_| {
            let mut stream = UnixStream::connect(socket).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            stream
        };
        Vec::from_iter((0..PARKED_FOR_EACH_TASK).map(open))
    };
    let mut connections = [0; 2];
    let growth = [(0, nginx.process.id()), (1, cluster.daemon_pid())].map(|(side, pid)| {
        let before = memory(&[pid]);
        let parked = Vec::from_iter(tasks.iter().flat_map(|task| match side {
            0 => park(nginx.socket, "key"),
            _ => park(&socket_of(alloc, task), &alloc.token(task)),
        }));
        // Until the last query has reached Consul, the process has work.
        until(|| cpu(&[pid], Duration::from_secs(2)) < 0.5);
        for stream in &parked {
            stream.set_nonblocking(true).unwrap();
            assert!(std::io::Read::read(&mut &*stream, &mut [0]).is_err(), "a query was answered");
        }
        connections[side] = connections_to_consul(pid);
        memory(&[pid]) - before
    });
    compare("Memory for 5,000 parked blocking queries, HTTPS, beside nginx", "MiB", growth);
    compare("Their connections to Consul", "", connections.map(|count| count as f64));
}
