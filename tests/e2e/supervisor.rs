//! A supervisor by itself, spoken to as the daemon does.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::OwnedFd;

use nomad_driver_keeper::ipc::{receive, send, socket};
use rustix::net::{SocketAddrUnix, bind, connect, listen};

use crate::support::*;

const SOCKET: &str = "/run/supervisor.sock";
const EXIT_FILE: &str = "/run/state/run/exit.json";
/// Ends with code 7 once `/run/go` exists.
const ENDS_ON_CUE: &str = "touch ready; until test -e go; do sleep 0.02; done; exit 7";

/// Starts a script in `/run`, with no sandbox, and waits for it to create `ready`.
fn launch(script: &str) {
    shell("mkdir /run/state && mount -t tmpfs -o size=64k tmpfs /run/state && mkdir /run/state/run");
    let launch = json!({
        "run_dir": "/run/state/run",
        "argv": ["/bin/sh", "-c", script],
        "env": {"PATH": "/usr/bin:/bin"},
        "accessor": "first",
        "logs": {"alloc_dir": "/run", "task": "t", "is_disabled": true},
        "plan": {
            "isolation": "off",
            "user": {"name": "root", "uid": 0, "gid": 0, "groups": [], "is_dynamic": false},
            "home": "/run",
            "view": {
                "grants": [], "masks": [], "files": [], "links": [], "host_files": [],
                "has_run": false, "has_var_tmp": false, "has_sys": false, "task_dir": "/run",
            },
            "work_dir": ".",
            "capabilities": 0,
            "oom_score_adj": 0,
        },
    });
    fs::write("/run/launch", launch.to_string()).unwrap();
    let listener = socket().unwrap();
    bind(&listener, &SocketAddrUnix::new(SOCKET).unwrap()).unwrap();
    listen(&listener, 16).unwrap();
    let mut command = std::process::Command::new(std::env::var("KEEPER_BIN").unwrap());
    command.args(["supervise", "alone"]).stdin(File::open("/run/launch").unwrap()).stdout(listener);
    assert!(command.status().unwrap().success());
    await_file("ready");
}

/// Also removes it, so that it can be awaited again.
fn await_file(name: &str) {
    until(|| fs::remove_file(format!("/run/{name}")).is_ok());
}

fn request(body: Json) -> OwnedFd {
    let connection = socket().unwrap();
    connect(&connection, &SocketAddrUnix::new(SOCKET).unwrap()).expect("the supervisor has ended");
    send(&connection, &body, &[]).unwrap();
    connection
}

/// Null if the supervisor closes the connection.
fn reply(connection: &OwnedFd) -> Json {
    until_some(|| match receive::<Json>(connection) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => None,
        received => Some(received.unwrap().map_or(Json::Null, |(reply, _)| reply)),
    })
}

fn ask(body: Json) -> Json {
    reply(&request(body))
}

fn kill_policy(seconds: u64) -> Json {
    json!({"signal": "SIGTERM", "timeout": {"secs": seconds, "nanos": 0}})
}

fn notify(accessor: &str, notice: Json) -> Json {
    json!({"notify": {"accessor": accessor, "notice": notice, "variables": {}}})
}

fn restart(accessor: &str, seconds: u64) -> Json {
    notify(accessor, json!({"restart": kill_policy(seconds)}))
}

fn await_supervisors_end() {
    until_eq(|| processes(|line| line.ends_with("supervise alone")), vec![]);
}

/// Returns when the supervisor has seen the exit of [`ENDS_ON_CUE`].
fn end_the_task() {
    shell("touch /run/go");
    until_eq(|| ask(json!("usage")), json!({"refused": "the task is not running"}));
}

e2e!(a_restart_says_whether_it_had_to_kill);
fn a_restart_says_whether_it_had_to_kill(_: Setup) {
    launch("trap 'test -e deaf || exit' TERM; touch ready; while :; do sleep 0.02; done");
    let watcher = request(json!("watch"));
    assert_eq!(reply(&watcher), "done");
    assert_eq!(ask(restart("second", 100)), json!({"restarted": {"was_killed": false}}));
    await_file("ready");
    shell("touch /run/deaf");
    assert_eq!(ask(restart("third", 1)), json!({"restarted": {"was_killed": true}}));
    assert_eq!(ask(restart("third", 1)), "done");
    assert_eq!(receive::<Json>(&watcher).unwrap_err().kind(), ErrorKind::WouldBlock, "a restart is no exit");
}

e2e!(a_process_that_is_being_stopped_gets_no_notice);
fn a_process_that_is_being_stopped_gets_no_notice(_: Setup) {
    launch("trap 'touch draining' TERM; touch ready; while :; do sleep 0.02; done");
    let overtaken = request(restart("second", 1000));
    await_file("draining");
    assert_eq!(ask(json!({"stop": kill_policy(1000)})), "done");
    assert_eq!(ask(notify("third", json!({"signal": "SIGKILL"}))), "not_running");
    assert_eq!(ask(restart("fourth", 0)), "not_running");
    assert_eq!(reply(&overtaken), "not_running");
    assert_eq!(ask(json!("watch")), "done");
}

e2e!(an_exit_that_cannot_be_recorded_waits_for_a_watcher);
fn an_exit_that_cannot_be_recorded_waits_for_a_watcher(_: Setup) {
    launch(ENDS_ON_CUE);
    shell("mount -o remount,ro /run/state");
    end_the_task();
    assert_eq!(ask(json!({"signal": "SIGHUP"})), "done");
    assert_eq!(ask(json!({"stop": kill_policy(1)})), "done");
    assert_eq!(ask(restart("second", 1)), "not_running");
    assert_eq!(ask(json!("watch")), json!({"exited": {"code": {"code": 7, "oom_killed": false}}}));
    await_supervisors_end();
}

e2e!(an_exit_is_recorded_when_there_is_room);
fn an_exit_is_recorded_when_there_is_room(_: Setup) {
    launch(ENDS_ON_CUE);
    shell("! cat /dev/zero > /run/state/filler");
    end_the_task();
    shell("rm /run/state/filler");
    await_supervisors_end();
    assert_says(&fs::read_to_string(EXIT_FILE).unwrap(), "\"code\":7");
}

e2e!(an_exit_is_recorded_when_its_directory_is_back);
fn an_exit_is_recorded_when_its_directory_is_back(_: Setup) {
    launch(ENDS_ON_CUE);
    shell("rmdir /run/state/run");
    end_the_task();
    shell("mkdir /run/state/run");
    await_supervisors_end();
    assert_says(&fs::read_to_string(EXIT_FILE).unwrap(), "\"code\":7");
}
