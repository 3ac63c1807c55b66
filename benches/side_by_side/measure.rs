//! Reading figures off processes and tasks, and printing them.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

use crate::support::*;

pub fn median(samples: Vec<f64>) -> f64 {
    percentile(samples, 50)
}

pub fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() * percent / 100]
}

/// The medians for `raw_exec` and for keeper, taken in turns.
pub fn alternate(rounds: usize, mut sample: impl FnMut(usize) -> f64) -> [f64; 2] {
    let pairs = Vec::from_iter((0..rounds).map(|_| [sample(0), sample(1)]));
    [0, 1].map(|side| median(pairs.iter().map(|pair| pair[side]).collect()))
}

/// For a cost: less is better.
pub fn compare(measure: &str, unit: &str, [theirs, ours]: [f64; 2]) {
    let digits = |value: f64| if value < 1.0 { 3 } else { usize::from(value < 100.0) };
    println!(
        "| {measure} | {theirs:.*} {unit} | {ours:.*} {unit} | {:.2} |",
        digits(theirs),
        digits(ours),
        theirs / ours
    );
}

pub fn state(measure: &str, figure: &str) {
    println!("| {measure} | | {figure} | |");
}

pub fn millis(work: impl FnOnce()) -> f64 {
    let began = Instant::now();
    work();
    began.elapsed().as_secs_f64() * 1e3
}

/// Proportional set size, in MiB.
pub fn memory(pids: &[u32]) -> f64 {
    mebibytes(pids, "smaps_rollup", "Pss:")
}

/// The most that was ever resident.
pub fn peak_memory(pid: u32) -> f64 {
    mebibytes(&[pid], "status", "VmHWM:")
}

/// The part of that which is not the binary's own pages.
pub fn heap(pids: &[u32]) -> f64 {
    mebibytes(pids, "smaps_rollup", "Pss_Anon:")
}

fn mebibytes(pids: &[u32], file: &str, field: &str) -> f64 {
    let kib = |pid| {
        let figures = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
        figures
            .lines()
            .find_map(|line| line.strip_prefix(field)?.trim_end_matches("kB").trim().parse::<f64>().ok())
            .unwrap()
    };
    pids.iter().map(kib).sum::<f64>() / 1024.0
}

/// The plugin and the daemon.
pub fn keeper(cluster: &Cluster) -> Vec<u32> {
    vec![cluster.plugin_pid(), cluster.daemon_pid()]
}

pub fn supervisors() -> Vec<u32> {
    processes(|line| line.starts_with("nomad-driver-keeper supervise"))
}

pub fn cpu_time(pids: &[u32]) -> Duration {
    let clock = |pid: &u32| clock_getcpuclockid(Pid::from_raw(pid.cast_signed())).unwrap();
    pids.iter().map(|pid| Duration::from(clock(pid).now().unwrap())).sum()
}

pub fn connections_to_consul(pid: u32) -> usize {
    let sockets = shell("ss -Htnp state established '( dport = :8500 or dport = :8501 )'");
    sockets.matches(&format!("pid={pid},")).count()
}

/// The share of one core, in percent, that the processes use over `span`.
pub fn cpu(pids: &[u32], span: Duration) -> f64 {
    let before = cpu_time(pids);
    std::thread::sleep(span);
    (cpu_time(pids) - before).div_duration_f64(span) * 100.0
}

pub fn metric(name: &str) -> Option<f64> {
    let page = http().get("http://127.0.0.1:9464/metrics").send().ok()?.text().ok()?;
    page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}

pub struct Launched<'a> {
    pub job: String,
    pub allocs: Vec<Alloc<'a>>,
    /// From the first "Received" to the last "Started".
    pub millis: f64,
}

/// Runs a job of `count` allocations with one task `t` each, and waits until all have started.
pub fn launch(cluster: &Cluster, count: usize, task: Task) -> Launched<'_> {
    launch_with(cluster, count, 10, task.with("logs {\nmax_files = 1\nmax_file_size = 1\n}"))
}

pub fn launch_with(cluster: &Cluster, count: usize, disk: usize, task: Task) -> Launched<'_> {
    launch_group(cluster, count, disk, &[task])
}

pub fn launch_group<'a>(cluster: &'a Cluster, count: usize, disk: usize, tasks: &[Task]) -> Launched<'a> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let more = format!("count = {count}\nephemeral_disk {{ size = {disk} }}");
    let job = cluster.submit(&job(&format!("j{}", JOBS.fetch_add(1, Relaxed)), &[group("g", &more, tasks)]));
    let times = until_some(|| {
        // Seldom, since asking takes the cores from what is measured.
        std::thread::sleep(Duration::from_millis(400 + 4 * (count * tasks.len()) as u64));
        let allocs = cluster.nomad("GET", &format!("job/{job}/allocations"), Json::Null);
        let states = || {
            items(&allocs).filter_map(|alloc| alloc["TaskStates"].as_object()).flat_map(|all| all.values())
        };
        let events = || states().flat_map(|state| items(&state["Events"]));
        let times = ["Received", "Started"].map(|kind| {
            Vec::from_iter(
                events().filter(|event| event["Type"] == kind).filter_map(|event| event["Time"].as_i64()),
            )
        });
        (times[1].len() == count * tasks.len()).then_some(times)
    });
    let millis = (times[1].iter().max().unwrap() - times[0].iter().min().unwrap()) as f64 / 1e6;
    Launched { allocs: cluster.allocs(&job, count), job, millis }
}
