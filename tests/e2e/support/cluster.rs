//! A cluster from `scripts/cluster`.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use super::*;

/// On the tmpfs that `scripts/isolate` mounts.
pub const DIR: &str = "/run/c";
const NOMAD_CLIENT: &str = "127.0.0.1:4646";
const NOMAD_SERVER: &str = "127.0.0.1:4656";

pub struct Cluster {
    pub consul: Consul,
}

impl Cluster {
    /// For changes that an agent reads at its next start.
    pub fn setup(&self) -> Setup {
        Setup(())
    }

    pub fn path(&self, path: &str) -> String {
        format!("{DIR}/{path}")
    }

    #[track_caller]
    pub fn script(&self, command: &str, args: &[&str]) {
        run(Command::new(project("scripts/cluster")).args([command, DIR]).args(args));
    }

    #[track_caller]
    pub fn start(&self, agent: &str) {
        self.script("start", &[agent]);
    }

    #[track_caller]
    pub fn stop(&self, agent: &str, signal: &str) {
        self.script("stop", &[agent, signal]);
    }

    pub fn pid(&self, agent: &str) -> u32 {
        fs::read_to_string(self.path(&format!("{agent}.pid"))).unwrap().trim().parse().unwrap()
    }

    pub fn consul_at(&self, address: &str) -> Consul {
        Consul { address: address.into(), ..self.consul.clone() }
    }

    /// An auth method like the usual one, with these fields changed.
    pub fn auth_method(&self, name: &str, changes: Json) {
        self.script("trust", &["consul", name, &changes.to_string()]);
    }

    fn nomad_token(&self) -> String {
        fs::read_to_string(self.path("nomad-token")).unwrap_or_default().trim().into()
    }

    /// `bare`, which accepts Nomad's JWTs and gives them nothing.
    pub fn method_without_rules(&self, max_token_ttl: Json) -> &'static str {
        let config = self.consul.get("acl/auth-method/nomad-workloads")["Config"].clone();
        self.consul.must(
            "PUT",
            "acl/auth-method",
            json!({"Name": "bare", "Type": "jwt", "Config": config, "MaxTokenTTL": max_token_ttl}),
        );
        "bare"
    }

    /// `nomad-keeper`, whose tokens live for the shortest time that Consul allows.
    pub fn expiring_method(&self) -> &'static str {
        self.auth_method("nomad-keeper", json!({"MaxTokenTTL": "1m"}));
        "auth_method = \"nomad-keeper\""
    }

    pub fn try_nomad(&self, method: &str, path: &str, body: Json) -> Result<Json, String> {
        self.ask_nomad(NOMAD_CLIENT, method, path, body)
    }

    fn ask_nomad(&self, agent: &str, method: &str, path: &str, body: Json) -> Result<Json, String> {
        let request = http().request(method.parse().unwrap(), format!("http://{agent}/v1/{path}"));
        let request = if body.is_null() { request } else { request.json(&body) };
        let reply =
            request.header("X-Nomad-Token", self.nomad_token()).send().map_err(|error| error.to_string())?;
        if reply.status().is_success() {
            Ok(reply.json().unwrap_or_default())
        } else {
            Err(reply.text().unwrap_or_default())
        }
    }

    #[track_caller]
    pub fn nomad(&self, method: &str, path: &str, body: Json) -> Json {
        self.try_nomad(method, path, body).unwrap_or_else(|error| panic!("{method} {path}: {error}"))
    }

    /// `nomad`, `consul` or `nomad-driver-keeper`, as an operator of this cluster runs it.
    pub fn cli(&self, program: &str) -> Command {
        let installed =
            std::env::var(format!("{}_BIN", program.trim_start_matches("nomad-driver-").to_uppercase()));
        let mut command = Command::new(installed.unwrap_or(program.into()));
        let dirs = ["NOMAD_BIN", "CONSUL_BIN"]
            .map(|name| Path::new(&std::env::var(name).unwrap()).parent().unwrap().display().to_string());
        command
            .env_clear()
            .env("PATH", format!("{}:{}", dirs.join(":"), std::env::var("PATH").unwrap()))
            .env("CHECKPOINT_DISABLE", "1");
        command.env("NOMAD_TOKEN", self.nomad_token()).env("CONSUL_HTTP_TOKEN", &self.consul.root_token);
        command.env("KEEPER_STATE_DIR", self.path("keeper"));
        command
    }

    /// Whether it succeeded, and all that it printed.
    pub fn keeper(&self, args: &[&str]) -> (bool, String) {
        let output = feed(self.cli("nomad-driver-keeper").args(args), b"");
        (output.status.success(), text(&output))
    }

    /// Gives the agents, for their next start, the blocks that `setup` has printed.
    pub fn add_printed_blocks(&self, shown: &str) {
        let (_, blocks) = shown.split_once("# Add this on each Nomad server").unwrap();
        let (server, client) = blocks.split_once("# Install the plugin").unwrap();
        self.setup()
            .file("nomad-server.d/keeper.hcl", &format!("#{server}"))
            .file("nomad.d/keeper.hcl", &format!("#{client}"));
    }

    /// Null while no daemon answers.
    pub fn status(&self) -> Json {
        serde_json::from_str(&self.keeper(&["status", "--json"]).1).unwrap_or_default()
    }

    /// Returns the job's id. It goes to the server: a client that is shutting down answers 200 and drops it.
    #[track_caller]
    pub fn submit(&self, hcl: &str) -> String {
        let post = |path, body| self.ask_nomad(NOMAD_SERVER, "POST", path, body).unwrap();
        let job = post("jobs/parse", json!({"JobHCL": hcl, "Canonicalize": true}));
        post("jobs", json!({"Job": job}));
        string(&job["ID"])
    }

    /// Waits for this many, and gives them in the order of their names.
    #[track_caller]
    pub fn allocs(&self, job: &str, count: usize) -> Vec<Alloc<'_>> {
        let list = || {
            let all = self.try_nomad("GET", "allocations", Json::Null).unwrap_or_default();
            let ours = items(&all).filter(|alloc| alloc["JobID"] == job && alloc["DesiredStatus"] == "run");
            ours.map(|alloc| (string(&alloc["Name"]), string(&alloc["ID"])))
                .collect::<std::collections::BTreeSet<_>>()
        };
        watch(list, |found| found.len() >= count)
            .into_iter()
            .map(|(_, id)| Alloc { id, cluster: self })
            .collect()
    }

    /// A job of one group.
    #[track_caller]
    pub fn run_group(&self, name: &str, more: &str, tasks: &[Task]) -> Alloc<'_> {
        self.allocs(&self.submit(&job(name, &[group("g", more, tasks)])), 1).remove(0)
    }

    #[track_caller]
    pub fn run(&self, name: &str, tasks: &[Task]) -> Alloc<'_> {
        self.run_group(name, "", tasks)
    }

    /// Waits for each copy of the task to print a line.
    #[track_caller]
    pub fn run_many(&self, name: &str, count: usize, task: Task) -> Vec<Alloc<'_>> {
        let allocs =
            self.allocs(&self.submit(&job(name, &[group("g", &format!("count = {count}"), &[task])])), count);
        allocs.iter().for_each(|alloc| _ = alloc.await_lines("t", 1));
        allocs
    }

    pub fn stop_job(&self, job: &str) {
        self.nomad("DELETE", &format!("job/{job}"), Json::Null);
    }

    pub fn node(&self) -> Json {
        let id = string(&self.nomad("GET", "agent/self", Json::Null)["stats"]["client"]["node_id"]);
        self.nomad("GET", &format!("node/{id}"), Json::Null)
    }

    pub fn attribute(&self, name: &str) -> String {
        string(&self.node()["Attributes"][format!("driver.keeper.{name}")])
    }

    #[track_caller]
    pub fn plugin_pid(&self) -> u32 {
        watch(|| processes(|line| line == self.path("plugins/nomad-driver-keeper")), |pids| pids.len() == 1)
            [0]
    }

    /// The one that holds the state directory. Earlier ones may still be finishing requests.
    #[track_caller]
    pub fn daemon_pid(&self) -> u32 {
        until_some(|| {
            let pid = fs::read_to_string(self.path("keeper/lock")).ok()?.parse().ok()?;
            is_running(pid).then_some(pid)
        })
    }

    /// Returns when Nomad has launched another.
    pub fn kill_plugin(&self) {
        let old = self.plugin_pid();
        kill("KILL", old);
        until(|| self.plugin_pid() != old && self.status()["has_agent"] == true);
    }

    /// Returns when its successor is at work.
    pub fn kill_daemon(&self) {
        self.kill_daemon_now(self.freeze_daemon());
    }

    pub fn kill_daemon_now(&self, old: u32) {
        kill("KILL", old);
        until(|| self.daemon_pid() != old && !self.status().is_null());
    }

    /// Stops the daemon in its tracks at a moment when no login is under way, and returns its PID. A kill
    /// during a login would leak that token, which no client can prevent.
    pub fn freeze_daemon(&self) -> u32 {
        until_some(|| {
            let pid = self.daemon_pid();
            kill("STOP", pid);
            // A request that it had sent has been served by the time that a later write of ours has.
            self.consul.must("PUT", "kv/barrier", json!(1));
            let records = self.records();
            let is_safe = self.consul.our_tokens().iter().all(|accessor| records.contains(accessor));
            if !is_safe {
                kill("CONT", pid);
            }
            is_safe.then_some(pid)
        })
    }

    /// The text of every record of a token.
    pub fn records(&self) -> String {
        shell(&format!("cat {DIR}/keeper/tokens/* {DIR}/keeper/logins/* 2>/dev/null || true"))
    }

    pub fn restart_agent(&self, signal: &str) {
        self.stop("nomad", signal);
        self.start("nomad");
    }

    /// Does to the client what a power cut does, up to the start of its agent.
    pub fn cut_power(&self) {
        let daemon = self.freeze_daemon();
        kill("STOP", self.plugin_pid());
        let plugin = self.plugin_pid();
        self.stop("nomad", "KILL");
        let helpers = processes(|line| line.starts_with("nomad-driver-keeper ") || line.ends_with("logmon"));
        for pid in [plugin, daemon].into_iter().chain(helpers) {
            shell(&format!("kill -9 {pid} 2>/dev/null || true"));
            until(|| !is_running(pid));
        }
        shell(&format!(
            "grep -oE '{DIR}/nomad/alloc/[^ ]*/(secrets|private) ' /proc/mounts | xargs -r -n1 umount --lazy
            cat /proc/sys/kernel/random/uuid > /run/boot_id.$$ && mount --bind /run/boot_id.$$ /proc/sys/kernel/random/boot_id"
        ));
    }

    pub fn install(&self, binary: &str) {
        run(Command::new(binary)
            .args(["install", "--plugin-dir", &self.path("plugins")])
            .args(["--state-dir", &self.path("keeper")]));
    }

    /// Returns when the daemon of the other release is at work.
    pub fn switch_release(&self) {
        let is_next = watch(|| self.status(), |status| !status.is_null())["version"] == NEXT_VERSION;
        self.install(&if is_next { KEEPER.into() } else { next_release() });
        watch(
            || self.status()["version"].clone(),
            |version| !version.is_null() && (version == NEXT_VERSION) != is_next,
        );
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("nomad.log")).unwrap_or_default()).into()
    }

    /// Nothing is left of stopped tasks, at Consul or on disk.
    #[track_caller]
    pub fn await_clean(&self) {
        until_eq(|| self.consul.our_tokens(), vec![]);
        until_eq(
            || {
                shell(&format!(
                    "find {DIR}/keeper/{{tasks,tokens,files,logins}} -mindepth 1 2>/dev/null || true"
                ))
            },
            String::new(),
        );
    }

    /// Every secret that a server has ever stored, from its Raft log.
    fn secrets(&self) -> HashSet<String> {
        let stores = shell(&format!("find {DIR}/consul* -type f -path '*/raft/*' 2>/dev/null || true"));
        let logs = stores
            .lines()
            .map(|store| String::from_utf8_lossy(&fs::read(store).unwrap_or_default()).into_owned());
        logs.flat_map(|log| {
            Vec::from_iter(
                log.split("SecretID")
                    .skip(1)
                    .filter_map(|rest| uuids(rest.get(..44)?).next().map(Into::into)),
            )
        })
        .collect()
    }
}

fn uuids(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_hexdigit() && c != '-')
        .filter_map(|word| word.get(word.len().checked_sub(36)?..))
}

/// Every test ends by looking for secrets in the agent's log, which holds the plugin's, and in all events.
impl Drop for Cluster {
    fn drop(&mut self) {
        let log = self.log();
        if std::thread::panicking() {
            let kept =
                format!("{}/{}.log", env!("CARGO_TARGET_TMPDIR"), std::thread::current().name().unwrap());
            let telling =
                |line: &&str| ["[ERROR]", "nomad-driver-keeper:"].iter().any(|mark| line.contains(mark));
            let lines: Vec<_> = log.lines().filter(telling).collect();
            lines[lines.len().saturating_sub(20)..].iter().for_each(|line| eprintln!("{line:.420}"));
            let _ = fs::write(&kept, &log);
            return eprintln!("Nomad's log is {kept}");
        }
        let seen = format!("{log}{:?}{}", self.try_nomad("GET", "allocations", Json::Null), self.status());
        let secrets = self.secrets();
        assert!(
            !secrets.is_empty() || !Path::new(&self.path("consul.pid")).exists(),
            "found no secret to look for"
        );
        // At debug level Nomad prints the settings of each template runner, with a token of its own in them.
        let has_token = |line: &&str| {
            uuids(line).filter(|word| secrets.contains(*word)).count()
                > line.contains("(runner) final config").into()
        };
        assert_eq!(seen.lines().find(has_token), None, "a token was logged");
        assert_eq!(seen.lines().find(|line| line.contains("eyJhbGci")), None, "a JWT was logged");
    }
}
