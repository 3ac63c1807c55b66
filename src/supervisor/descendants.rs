//! The supervisor's descendants, as `/proc` shows them. Orphans are adopted, so these are all of the
//! task's processes.

use std::collections::HashMap;
use std::fs;

use rustix::process::{Pid, Signal, getpid, kill_process, kill_process_group};

use crate::sandbox::Usage;

#[derive(Debug, PartialEq)]
struct Process {
    pid: Pid,
    parent: i32,
    session: i32,
    /// Its own time and that of the children it has reaped.
    user_ticks: u64,
    system_ticks: u64,
    pages: u64,
}

pub fn kill_all() {
    if getpid().is_init() {
        // This is kill(-1), which from the first process of a namespace reaches all others in it at once.
        let _ = kill_process_group(Pid::INIT, Signal::KILL);
        return;
    }
    for process in list() {
        let _ = kill_process(process.pid, Signal::KILL);
    }
}

/// A shell with job control spreads its children over several process groups.
pub fn kill_session(leader: Pid) {
    for process in list() {
        if process.session == leader.as_raw_pid() {
            // The group too, for any child that it forked since we looked.
            let _ = kill_process_group(process.pid, Signal::KILL);
            let _ = kill_process(process.pid, Signal::KILL);
        }
    }
}

pub fn usage() -> Usage {
    let processes = list();
    let total = |part: fn(&Process) -> u64| processes.iter().map(part).sum::<u64>();
    Usage {
        user: Usage::from_ticks(total(|process| process.user_ticks)),
        system: Usage::from_ticks(total(|process| process.system_ticks)),
        rss: total(|process| process.pages) * rustix::param::page_size() as u64,
        cache_and_total: None,
    }
}

fn list() -> Vec<Process> {
    let mut children: HashMap<i32, Vec<Process>> = HashMap::new();
    for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
        let is_process = entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok());
        if is_process
            && let Ok(stat) = fs::read(entry.path().join("stat"))
            && let Some(process) = parse(&String::from_utf8_lossy(&stat))
        {
            children.entry(process.parent).or_default().push(process);
        }
    }
    let mut processes = children.remove(&getpid().as_raw_pid()).unwrap_or_default();
    let mut next = 0;
    while let Some(process) = processes.get(next) {
        processes.extend(children.remove(&process.pid.as_raw_pid()).unwrap_or_default());
        next += 1;
    }
    processes
}

fn parse(stat: &str) -> Option<Process> {
    // A process chooses its name, and may put brackets and blanks in it.
    let (head, tail) = stat.rsplit_once(") ")?;
    let fields: Vec<&str> = tail.split(' ').collect();
    // By their numbers in proc(5).
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    Some(Process {
        pid: Pid::from_raw(head.split(' ').next()?.parse().ok()?)?,
        parent: field(4)?.try_into().ok()?,
        session: field(6)?.try_into().ok()?,
        user_ticks: field(14)? + field(16)?,
        system_ticks: field(15)? + field(17)?,
        pages: field(24)?,
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_name_disguises_a_process(name in "[() S1\n]{0,15}") {
            let stat = format!("7 ({name}) S 4 5 6 0 -1 0 0 0 0 0 14 15 16 17 20 0 1 0 22 23 24 25");
            let expected = Process { pid: Pid::from_raw(7).unwrap(), parent: 4, session: 6, user_ticks: 30, system_ticks: 32, pages: 24 };
            prop_assert_eq!(parse(&stat), Some(expected));
        }
    }
}
