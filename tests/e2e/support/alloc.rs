//! One allocation, as Nomad and its files show it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::SystemTime;

use super::*;

pub struct Alloc<'a> {
    pub id: String,
    pub cluster: &'a Cluster,
}

impl Alloc<'_> {
    pub fn path(&self, path: &str) -> PathBuf {
        format!("{}/nomad/alloc/{}/{path}", cluster::DIR, self.id).into()
    }

    /// Empty if there is no such file.
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap_or_default()
    }

    pub fn token(&self, task: &str) -> String {
        self.read(&format!("{task}/secrets/consul_token"))
    }

    /// Waits for the task's file to hold another token than `old`.
    #[track_caller]
    pub fn next_token(&self, task: &str, old: &str) -> String {
        watch(|| self.token(task), |token| !token.is_empty() && token != old)
    }

    /// Returns its successor.
    #[track_caller]
    pub fn revoke(&self, task: &str) -> String {
        let old = self.token(task);
        self.cluster.consul.revoke(&old);
        self.next_token(task, &old)
    }

    pub fn log(&self, task: &str, stream: &str) -> String {
        let files = (0..).map_while(|index| {
            fs::read_to_string(self.path(&format!("alloc/logs/{task}.{stream}.{index}"))).ok()
        });
        files.collect()
    }

    pub fn lines(&self, task: &str) -> Vec<String> {
        self.log(task, "stdout").lines().map(Into::into).collect()
    }

    /// Waits for at least this many lines.
    #[track_caller]
    pub fn await_lines(&self, task: &str, count: usize) -> Vec<String> {
        // The state first: once that shows a failure, the log is whole.
        let seen = || (self.state(task), self.lines(task), self.log(task, "stderr"));
        let (state, lines, errors) =
            watch(seen, |(state, lines, _)| lines.len() >= count || state["Failed"] == true);
        assert!(lines.len() >= count, "{task} failed: {errors} {:#?}", state["Events"]);
        lines
    }

    pub fn state(&self, task: &str) -> Json {
        let mut state = self.full_state(task);
        // So that a failing test prints what can be read.
        for event in state.get_mut("Events").and_then(Json::as_array_mut).into_iter().flatten() {
            event
                .as_object_mut()
                .unwrap()
                .retain(|key, _| ["Type", "DisplayMessage", "Details"].contains(&&**key));
        }
        state
    }

    fn full_state(&self, task: &str) -> Json {
        self.cluster.try_nomad("GET", &format!("allocation/{}", self.id), Json::Null).unwrap_or_default()["TaskStates"][task].clone()
    }

    #[track_caller]
    pub fn await_state(&self, task: &str, wanted: &str) -> Json {
        let state = watch(|| self.state(task), |state| state["State"] == wanted || state["State"] == "dead");
        assert_eq!(state["State"], wanted, "{task}: {} {:#?}", self.log(task, "stderr"), state["Events"]);
        state
    }

    /// The messages of a task's events of this type, as `nomad alloc status` shows them.
    pub fn events_of(&self, task: &str, kind: &str) -> Vec<String> {
        let state = self.state(task);
        items(&state["Events"])
            .filter(|event| event["Type"] == kind)
            .map(|event| string(&event["DisplayMessage"]))
            .collect()
    }

    /// Those that keeper sent.
    pub fn events(&self, task: &str) -> Vec<String> {
        self.events_of(task, "Driver")
    }

    /// From the agent's log, as a task keeps only its last ten events.
    pub fn count_events(&self, task: &str, fragment: &str) -> usize {
        let marks = [&format!("Task event: alloc_id={} task={task} ", self.id), fragment];
        self.cluster.log().lines().filter(|line| marks.iter().all(|mark| line.contains(mark))).count()
    }

    /// The SIGHUPs that a listener has had.
    pub fn notices(&self, task: &str) -> usize {
        self.log(task, "stdout").matches("hup ").count()
    }

    /// Changes whenever the token's file is written.
    pub fn stamp(&self, task: &str) -> (u64, SystemTime) {
        let file = fs::metadata(self.path(&format!("{task}/secrets/consul_token"))).unwrap();
        (file.ino(), file.modified().unwrap())
    }

    #[track_caller]
    pub fn supervisor(&self, task: &str) -> u32 {
        let label = format!("nomad-driver-keeper supervise {:.8}/{task}", self.id);
        watch(|| processes(|line| line == label), |pids| pids.len() == 1)[0]
    }

    /// The main process of a task on this driver.
    pub fn pid(&self, task: &str) -> String {
        shell(&format!("cat /proc/{0}/task/{0}/children", self.supervisor(task)))
    }

    /// A task's entry in `status`.
    pub fn status(&self, task: &str) -> Json {
        let status = self.cluster.status();
        let found =
            items(&status["tokens"]).find(|token| token["alloc_id"] == *self.id && token["task"] == task);
        found.cloned().unwrap_or_default()
    }

    #[track_caller]
    pub fn await_event(&self, task: &str, fragment: &str) -> String {
        let events =
            watch(|| self.events(task), |events| events.iter().any(|event| event.contains(fragment)));
        events.into_iter().find(|event| event.contains(fragment)).unwrap()
    }

    /// All that Nomad says of a task that has failed.
    #[track_caller]
    pub fn failure(&self, task: &str) -> String {
        let state = self.await_state(task, "dead");
        assert_eq!(state["Failed"], true, "{state:#?}");
        items(&state["Events"]).map(|event| string(&event["DisplayMessage"]) + "\n").collect()
    }

    /// The details of the last "Terminated" event.
    #[track_caller]
    pub fn exit(&self, task: &str) -> Json {
        let state = self.await_state(task, "dead");
        let exit = items(&state["Events"]).filter(|event| event["Type"] == "Terminated").last();
        exit.unwrap_or_else(|| panic!("{state:#?}"))["Details"].clone()
    }

    /// Waits for Nomad to write this many new JWTs. It is also how tests let time pass in silence.
    pub fn await_renewals(&self, task: &str, count: usize) {
        let jwt = || {
            ["consul", "consul_default"]
                .map(|name| self.read(&format!("{task}/secrets/nomad_{name}.jwt")))
                .concat()
        };
        for _ in 0..count {
            let old = watch(jwt, |jwt| !jwt.is_empty());
            watch(jwt, |jwt| !jwt.is_empty() && *jwt != old);
        }
    }

    pub fn exec(&self, task: &str) -> Command {
        let mut command = self.cluster.cli("nomad");
        command.args(["alloc", "exec", "-t=false", "-task", task, &self.id]);
        command
    }

    /// Runs a script inside the task, and returns all that it printed.
    pub fn sh(&self, task: &str, script: &str) -> String {
        text(&feed(self.exec(task).args(["/bin/sh", "-c", script]), b"")).trim().into()
    }

    /// Holds only once Nomad has started or recovered the task.
    pub fn runs_commands(&self, task: &str) -> bool {
        self.sh(task, "echo yes") == "yes"
    }

    pub fn restart(&self, task: &str) {
        let before = self.state(task)["StartedAt"].clone();
        self.cluster.nomad(
            "POST",
            &format!("client/allocation/{}/restart", self.id),
            json!({"TaskName": task}),
        );
        watch(|| self.state(task), |state| state["StartedAt"] != before && state["State"] == "running");
    }
}
