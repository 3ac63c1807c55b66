mod alloc;
mod cluster;
mod consul;
mod job;
mod proxy;
mod setup;
pub mod storage;
mod terminal;

use std::fmt::Debug;
use std::io::Write;
use std::process::{Command, Output, Stdio};
use std::sync::RwLock;
use std::time::{Duration, Instant};

pub use alloc::Alloc;
pub use cluster::Cluster;
pub use consul::Consul;
pub use job::{IDENTITY, Task, group, job};
pub use proxy::{Proxy, Reply, Request};
pub use serde_json::{Value as Json, json};
pub use setup::Setup;
pub use terminal::Terminal;

pub const KEEPER: &str = env!("CARGO_BIN_EXE_nomad-driver-keeper");
pub const NEXT_VERSION: &str = "99.0.0";
pub const INSIDE: &str = "KEEPER_TEST_IS_ISOLATED";
/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Makes tests of a function that takes a [`Setup`]: one for each Nomad version named, or one on the default Nomad.
macro_rules! e2e {
    ($name:ident) => {
        e2e!($name, default);
    };
    ($name:ident, $($version:ident),+) => {
        mod $name {$(
            #[test]
            fn $version() {
                crate::support::isolated(stringify!($version), super::$name);
            }
        )+}
    };
}

/// Like `e2e!`, but the suite runs only the first version, and `scripts/test --full` the others too.
macro_rules! e2e_spread {
    ($name:ident, $usual:ident $(, $other:ident)+) => {
        mod $name {
            #[test]
            fn $usual() {
                crate::support::isolated(stringify!($usual), super::$name);
            }
            $(
                #[test]
                #[ignore = "scripts/test --full runs it"]
                fn $other() {
                    crate::support::isolated(stringify!($other), super::$name);
                }
            )+
        }
    };
}

/// Held for reading by each test with a cluster, and for writing by one that needs all cores.
pub static CORES: RwLock<()> = RwLock::new(());

/// Runs the calling test again, under `scripts/isolate`.
pub fn isolated(version: &str, test: impl FnOnce(Setup)) {
    if std::env::var_os(INSIDE).is_some() {
        return test(Setup::new());
    }
    let _share = CORES.read();
    let version = version.strip_prefix('v').unwrap_or_default().replace('_', ".");
    let name = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(project("scripts/isolate"));
    command.arg(std::env::current_exe().unwrap()).args([
        &name,
        "--exact",
        "--nocapture",
        "--include-ignored",
    ]);
    let keeper = std::env::var("KEEPER_TEST_BIN").unwrap_or(KEEPER.into());
    command.env(INSIDE, "1").env("KEEPER_BIN", keeper).env("CONSUL_BIN", peer(&["consul"]));
    command.env("NOMAD_BIN", peer(&["nomad", &version])).env("TMPDIR", "/run");
    let output = command.stdin(Stdio::null()).output().unwrap();
    print!("{}", text(&output));
    assert!(output.status.success() && text(&output).contains("1 passed"));
}

/// The same source, built as [`NEXT_VERSION`].
pub fn next_release() -> String {
    std::env::var("KEEPER_NEXT_BIN").expect("run scripts/test, which builds a second release")
}

/// The build of the last release.
pub fn last_release() -> String {
    std::env::var("KEEPER_RELEASED_BIN").expect("run scripts/test, which builds the last release")
}

/// The suite runs the long tests at a part of their size, and `scripts/test --full` at their whole.
pub fn scaled(usual: usize, full: usize) -> usize {
    if std::env::var_os("KEEPER_TEST_FULL").is_some() { full } else { usual }
}

pub fn project(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

pub fn peer(args: &[&str]) -> String {
    run(Command::new(project("scripts/peers")).args(args))
}

pub fn text(output: &Output) -> String {
    String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat()).into()
}

/// The output of a command that must succeed.
#[track_caller]
pub fn run(command: &mut Command) -> String {
    let output = command.stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", text(&output));
    String::from_utf8_lossy(&output.stdout).trim().into()
}

#[track_caller]
pub fn shell(script: &str) -> String {
    run(Command::new("bash").args(["-euc", script]))
}

pub fn feed(command: &mut Command, input: &[u8]) -> Output {
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input));
        child.wait_with_output().unwrap()
    })
}

/// Looks until `is_awaited` holds for what it sees, and returns that.
#[track_caller]
pub fn watch<T: Debug>(mut look: impl FnMut() -> T, is_awaited: impl Fn(&T) -> bool) -> T {
    let began = Instant::now();
    loop {
        let seen = look();
        if is_awaited(&seen) {
            return seen;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting; last seen: {seen:#?}");
        std::thread::sleep(
            (began.elapsed() / 10).clamp(Duration::from_millis(20), Duration::from_millis(300)),
        );
    }
}

#[track_caller]
pub fn until(holds: impl FnMut() -> bool) {
    watch(holds, |holds| *holds);
}

#[track_caller]
pub fn until_eq<T: Debug + PartialEq>(look: impl FnMut() -> T, expected: T) {
    watch(look, |seen| *seen == expected);
}

/// Waits for a count to reach zero, for as long as it keeps falling. A loaded machine needs longer for a long queue.
#[track_caller]
pub fn until_none_left(mut count: impl FnMut() -> usize) {
    let mut left = count();
    while left > 0 {
        left = watch(&mut count, |now| *now < left);
    }
}

#[track_caller]
pub fn until_some<T: Debug>(look: impl FnMut() -> Option<T>) -> T {
    watch(look, Option::is_some).unwrap()
}

#[track_caller]
pub fn assert_says(text: &str, fragment: &str) {
    assert!(text.contains(fragment), "{fragment:?} is not in:\n{text}");
}

pub fn is_running(pid: u32) -> bool {
    std::fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|arguments| !arguments.is_empty())
}

pub fn kill(signal: &str, pid: u32) {
    shell(&format!("kill -s {signal} {pid}"));
}

/// The processes of this test's namespace whose arguments, joined by blanks, pass `is_wanted`.
pub fn processes(is_wanted: impl Fn(&str) -> bool) -> Vec<u32> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    let arguments = |pid: &u32| {
        std::fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default().replace('\0', " ")
    };
    pids.filter(|pid| is_wanted(arguments(pid).trim_end())).collect()
}

pub fn http() -> reqwest::blocking::Client {
    static CLIENT: std::sync::OnceLock<reqwest::blocking::Client> = std::sync::OnceLock::new();
    CLIENT
        .get_or_init(|| {
            reqwest::blocking::Client::builder()
                .no_proxy()
                .timeout(PATIENCE)
                .tls_certs_only([])
                .build()
                .unwrap()
        })
        .clone()
}

pub fn items(list: &Json) -> impl Iterator<Item = &Json> {
    list.as_array().into_iter().flatten()
}

pub fn string(value: &Json) -> String {
    value.as_str().unwrap_or_default().to_owned()
}
