//! A task that asks too much is refused, and its neighbour does not notice.

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::fixtures::*;
use super::probe::{Probe, answers};
use crate::support::*;

const CONNECTIONS: usize = 10_000;
/// How much the daemon may grow, whatever one task does.
const MEMORY_CAP_KIB: usize = 100 * 1024;

/// Lets `abuse` use one task's endpoint while another task calls Consul. It is given a function that changes the
/// neighbour's token, to call when the abuse is at its height.
fn beside_a_neighbour(cluster: &Cluster, abuse: impl FnOnce(&Endpoint, &dyn Fn())) {
    allow_many_connections();
    let greedy = Endpoint::of(&run_idle(cluster, "greedy", SOCKET), "greedy");
    let neighbour = run_idle(cluster, "neighbour", SOCKET);
    let endpoint = Endpoint::of(&neighbour, "neighbour");
    let caller = endpoint.caller();
    let probe = Probe::start("neighbour", Duration::from_millis(50), move || {
        answers(caller.request("GET", "kv/neighbour/greeting?raw").header("Connection", "close"), "hello")
    });
    let daemon = cluster.daemon_pid();
    let before = peak_memory_kib(daemon);

    abuse(&greedy, &|| revoke(&neighbour, "neighbour"));

    assert_eq!(probe.finish(), [""; 0]);
    let growth = peak_memory_kib(daemon) - before;
    println!("the daemon's peak grew by {growth} KiB, from {before}");
    assert!(growth < MEMORY_CAP_KIB);
    until_eq(|| read_reply(greedy.send("GET", "/v1/kv/greedy/greeting", "")).0, 200);
}

fn peak_memory_kib(pid: u32) -> usize {
    shell(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{pid}/status")).parse().unwrap()
}

fn is_answered(stream: &UnixStream) -> bool {
    poll(&mut [PollFd::new(stream.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO).unwrap() > 0
}

#[track_caller]
fn assert_refused((status, body): (u16, String), expected: &[u16]) {
    assert!(expected.contains(&status) && body.starts_with("keeper:"), "{status}: {body}");
}

/// Writes the piece again and again, until the daemon hangs up.
fn repeat(mut stream: UnixStream, piece: &[u8], pause: Duration) -> (u16, String) {
    let began = Instant::now();
    while !is_answered(&stream) && stream.write_all(piece).is_ok() {
        assert!(began.elapsed() < PATIENCE, "the daemon is still reading");
        std::thread::sleep(pause);
    }
    read_reply(stream)
}

e2e!(ten_thousand_connections_are_refused);
fn ten_thousand_connections_are_refused(setup: Setup) {
    let cluster = setup.start();
    beside_a_neighbour(&cluster, |greedy, rotate_neighbour| {
        let queries = greedy.park("greedy/greeting", CONNECTIONS);
        // Consul allows one address 200 connections, and the neighbour needs some of them.
        watch(|| queries.iter().filter(|query| !is_answered(query)).count(), |waiting| *waiting < 200);
        rotate_neighbour();
        cluster.consul.must("PUT", "kv/greedy/greeting", json!(1));
        let (served, refused): (Vec<_>, Vec<_>) =
            queries.into_iter().map(read_reply).partition(|reply| *reply == (200, "1".into()));
        println!("{} blocking queries were let through", served.len());
        assert!((32..200).contains(&served.len()));
        for reply in refused {
            assert_refused(reply, &[429]);
        }

        let silent = Vec::from_iter((0..CONNECTIONS).map(|_| greedy.connect()));
        rotate_neighbour();
        // Those that were let in are closed with no reply, when their time for a header is over.
        let refused = Vec::from_iter(silent.into_iter().map(read_reply).filter(|(status, _)| *status != 0));
        println!("{} silent connections were refused", refused.len());
        assert!(refused.len() > CONNECTIONS / 2);
        for reply in refused {
            assert_refused(reply, &[429]);
        }
    });
}

e2e!(requests_that_never_end_are_refused);
fn requests_that_never_end_are_refused(setup: Setup) {
    let cluster = setup.start();
    beside_a_neighbour(&cluster, |greedy, rotate_neighbour| {
        let second = Duration::from_secs(1);
        let put = |headers| greedy.send("PUT", "/v1/kv/greedy/big", headers);
        let chunk = format!("10000\r\n{}\r\n", "x".repeat(0x10000));
        let endless_body = || repeat(put("Transfer-Encoding: chunked\r\n"), chunk.as_bytes(), Duration::ZERO);
        assert_refused(endless_body(), &[413]);
        std::thread::scope(|scope| {
            let bodies = Vec::from_iter((0..40).map(|_| scope.spawn(endless_body)));
            rotate_neighbour();
            for body in bodies {
                assert_refused(body.join().unwrap(), &[408, 413, 429]);
            }
        });

        let slow_body = put("Content-Length: 1000\r\n");
        let mut slow_header = greedy.connect();
        slow_header.write_all(b"GET /v1/kv/greedy/greeting HTTP/1.1\r\nX-Slow: ").unwrap();
        std::thread::scope(|scope| {
            let slow_body = scope.spawn(|| repeat(slow_body, b"x", second));
            let slow_header = scope.spawn(|| repeat(slow_header, b"x", second));
            rotate_neighbour();
            assert_refused(slow_body.join().unwrap(), &[408]);
            let (status, _) = slow_header.join().unwrap();
            assert!([0, 408].contains(&status), "{status}");
        });
    });
}
