//! Tasks that have an endpoint, and ways to call it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub use crate::relay::fixtures::{Answer, Caller};
use crate::support::*;

pub const SOCKET: &str = "endpoint = \"socket\"";

pub fn at_port(port: u16) -> String {
    format!("endpoint = \"127.0.0.1:{port}\"")
}

/// A listener with these lines in its `consul` block.
pub fn idle(name: &str, consul: &str) -> Task {
    Task::listener(name).jwt_ttl("1h").consul(consul)
}

/// A container that a companion serves, in the network of its group.
pub fn container(name: &str) -> Task {
    Task::listener(name)
        .jwt_ttl("1h")
        .served("env = true")
        .driver("docker")
        .config("image = \"busybox:keeper\"")
}

/// Lets a task write the keys under `TASK/`, and stores `"hello"` in `TASK/greeting`.
pub fn grant_keys(cluster: &Cluster, job: &str, task: &str) {
    let role = format!("{job}-{task}");
    let rules = format!("key_prefix \"{task}/\" {{ policy = \"write\" }}");
    cluster.consul.role(&role, &cluster.consul.policy(&role, &rules));
    cluster.consul.must("PUT", &format!("kv/{task}/greeting"), json!("hello"));
}

/// Runs a job with one idle task. Both have this name, and the task may write its keys.
pub fn run_idle<'a>(cluster: &'a Cluster, name: &str, consul: &str) -> Alloc<'a> {
    grant_keys(cluster, name, name);
    let alloc = cluster.run(name, &[idle(name, consul)]);
    alloc.await_lines(name, 1);
    alloc
}

/// Deletes the real token of a task, and waits until it has another.
pub fn revoke(alloc: &Alloc, task: &str) {
    let old = alloc.live_token(task);
    alloc.cluster.consul.revoke(&old);
    until(|| alloc.live_token(task) != old);
}

/// Runs a script inside a task, and returns all that it printed. That goes through a file, because
/// `nomad alloc exec` can lose the output of a short command in a container.
pub fn run_inside(alloc: &Alloc, task: &str, script: &str) -> String {
    alloc.sh(task, &format!("({script}) > /local/draft 2>&1; mv /local/draft /local/output"));
    let output = alloc.path(&format!("{task}/local/output"));
    let printed = until_some(|| fs::read_to_string(&output).ok());
    fs::remove_file(output).unwrap();
    printed.trim().into()
}

/// A command that prints the body of a success, or else the status line.
pub fn wget(key: &str, path: &str) -> String {
    format!("busybox wget -qO- --header \"X-Consul-Token: {key}\" \"$CONSUL_HTTP_ADDR/v1/{path}\"")
}

/// A task's socket and its key, as the test reaches them from outside the task.
pub struct Endpoint {
    secrets: File,
    pub key: String,
}

impl Endpoint {
    pub fn of(alloc: &Alloc, task: &str) -> Self {
        Self { secrets: File::open(alloc.path(&format!("{task}/secrets"))).unwrap(), key: alloc.token(task) }
    }

    /// Through a descriptor, since a socket's path may have only 107 bytes.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/consul.sock", self.secrets.as_raw_fd()).into()
    }

    pub fn caller(&self) -> Caller {
        Caller::through(&self.path(), &self.key)
    }

    pub fn connect(&self) -> UnixStream {
        let stream = UnixStream::connect(self.path()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_write_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends the head of a request exactly as given, on a connection of its own.
    pub fn send(&self, method: &str, target: &str, headers: &str) -> UnixStream {
        let mut stream = self.connect();
        // A refusal can come before the request has been written. It can still be read.
        let _ = stream.write_all(head(method, target, &self.key, headers).as_bytes());
        stream
    }

    /// Starts this many blocking queries for the next change of a key.
    pub fn park(&self, key: &str, count: usize) -> Vec<UnixStream> {
        let now = self.caller().get(&format!("kv/{key}"));
        let target = format!("/v1/kv/{key}?raw&wait=10m&index={}", now.index());
        (0..count).map(|_| self.send("GET", &target, "")).collect()
    }
}

/// HTTP/1.1, with the connection closed after the reply.
pub fn head(method: &str, target: &str, key: &str, headers: &str) -> String {
    format!(
        "{method} {target} HTTP/1.1\r\nHost: consul\r\nConnection: close\r\nX-Consul-Token: {key}\r\n{headers}\r\n"
    )
}

/// The status and the body of the only reply on a connection. The status is 0 if it closed without one.
pub fn read_reply(mut stream: impl Read) -> (u16, String) {
    let mut reply = Vec::new();
    if let Err(error) = stream.read_to_end(&mut reply) {
        // A server that closes before it has read everything resets the connection.
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset, "the connection stayed open");
    }
    let reply = String::from_utf8_lossy(&reply);
    let (head, body) = reply.split_once("\r\n\r\n").unwrap_or_default();
    let status = head.split(' ').nth(1).and_then(|code| code.parse().ok());
    (status.unwrap_or(0), body.into())
}

/// The usual soft limit is 1,024 descriptors.
pub fn allow_many_connections() {
    shell(&format!("prlimit --pid {} --nofile=16384:", std::process::id()));
}
