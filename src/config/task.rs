//! The options that a job sets in a task's `config` block, and the rules between them.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::schema::{choice, options};
use super::values::{Capability, Endpoint, Name, Permissions, Signal, TaskPath, Unveil};

/// For `serve`, `file`, `service` and `check`.
const MOST_ENTRIES: usize = 64;
/// A task's `secrets/` holds 1 MiB unless the job asks for more.
const LARGEST_FILE: usize = 256 * 1024;

options! {
    pub struct TaskOptions {
        /// The program to run. A relative name is looked for in `local/`, in the task's directory, then
        /// on `PATH`.
        command: Option<String>,
        /// Its arguments.
        args: Vec<String>,
        /// In place of `command`: run nothing, and keep the tokens of these tasks of the group.
        serve: Vec<Name>,
        /// The working directory, as the task sees it. Falls back on the task's directory.
        work_dir: Option<PathBuf>,
        /// From 0 to 1000: how much sooner the kernel kills this task when the node is out of memory.
        oom_score_adj: i32 = 0,
        /// More host paths, such as `"r:/srv/data"`. Needs the plugin's `unveil_by_task`.
        unveil: Vec<Unveil>,
        /// Capabilities to have, out of the plugin's `allow_caps`.
        cap_add: Vec<Capability>,
        /// Capabilities to leave out of a `cap_add` of `"all"`. A task starts with none.
        cap_drop: Vec<Capability>,
        /// `"private"`, or `"host"` where the plugin has `sandbox = false`.
        pid_mode: Option<NamespaceMode>,
        /// As `pid_mode`.
        ipc_mode: Option<NamespaceMode>,
        /// Variables that are removed from the environment. `*` matches any text.
        denied_envvars: Vec<String>,
        /// Log rotation, where the plugin has `log_collection = "driver"`.
        logs: LogOptions,
        /// The task's Consul token. Without this block the defaults apply to a task that has the JWT file
        /// of an identity named `consul` or `consul_default`.
        consul: Option<TokenOptions>,
    }
}

choice! {
    pub enum NamespaceMode { Private = "private", Host = "host" }
}

options! {
    #[derive(Copy, Serialize, Deserialize)]
    pub struct LogOptions {
        /// How many files of each stream are kept.
        max_files: NonZeroU32 = 10,
        /// The size of each, in MB.
        max_file_size: NonZeroU32 = 10,
    }
}

options! {
    pub struct TokenOptions {
        /// The `identity` block whose JWT logs in. Falls back on `consul`, then on `consul_default`.
        identity: Option<Name>,
        /// Falls back on the plugin's `auth_method`.
        auth_method: Option<Name>,
        /// Gives the task an [endpoint](../docs/endpoint.md) and a key that never changes, in the place of a
        /// token: `"socket"`, or a loopback address in the task's network such as `"127.0.0.1:8500"`.
        endpoint: Option<Endpoint>,
        /// How the task hears of a new token: `"restart"`, `"signal"`, `"script"` or `"noop"`. Falls back on
        /// `"restart"`, though not for an expiry in a dispatched or periodic job.
        change_mode: Option<ChangeMode>,
        /// The signal for `change_mode = "signal"`.
        change_signal: Option<Signal>,
        /// The command for `change_mode = "script"`.
        change_script: Option<ScriptOptions>,
        /// The notice waits a random time up to this: `"5s"` for a restart, else `"0s"`.
        splay: Option<Duration>,
        /// How a restart asks the process to end.
        kill_signal: Signal = "SIGINT",
        /// How long a restart waits before it kills the process. The default is the most that a Nomad
        /// client grants a task by default.
        kill_timeout: Duration = "30s",
        /// How long a replaced token stays valid after the notice, unless it expires first.
        logout_delay: Duration = "1m",
        /// Sets `CONSUL_HTTP_TOKEN` and `CONSUL_TOKEN` in the process. Falls back on whether there is
        /// an `endpoint` or `change_mode` is `"restart"`, as only these keep them true.
        env: Option<bool>,
        /// Also writes `secrets/si_token`, for a Connect-native task. Proxies get it unasked.
        connect: bool = false,
        /// More files that hold the token.
        file: Vec<FileOptions>,
        /// Services that are registered with the task's token.
        service: Vec<ServiceOptions>,
        /// At a stop or a restart, the time between deregistering the services and signalling the process.
        deregister_delay: Duration = "0s",
        /// With `serve`: the owner of the token files. Falls back on the owner of the JWT file.
        uid: Option<u32>,
        /// With `serve`: their group.
        gid: Option<u32>,
        /// With `serve`: their mode, which is never wider than the JWT file's. With `gid` it falls back
        /// on `"0640"`, with `uid` alone on `"0600"`.
        perms: Option<Permissions>,
    }
}

choice! {
    pub enum ChangeMode { Restart = "restart", Signal = "signal", Script = "script", Noop = "noop" }
}

options! {
    pub struct ScriptOptions {
        /// Runs inside the task's sandbox, as its user.
        command: String,
        /// Its arguments.
        args: Vec<String>,
        /// It is killed after this time.
        timeout: Duration = "5s",
    }
}

options! {
    pub struct FileOptions {
        /// A path in the task's directory; with `serve`, in the served task's `secrets/`.
        destination: TaskPath,
        /// The content, up to 256 KiB. `{{token}}` is replaced, and nothing else.
        data: String,
    }
}

options! {
    pub struct ServiceOptions {
        /// The service's name. The task's token needs `service:write` on it.
        name: Name,
        /// The label of a port of the group, or a number.
        port: Option<String>,
        /// Falls back on the port's host address.
        address: Option<String>,
        /// Its tags.
        tags: Vec<String>,
        /// Its metadata.
        meta: BTreeMap<String, String>,
        /// Health checks, which Consul runs.
        check: Vec<CheckOptions>,
    }
}

options! {
    pub struct CheckOptions {
        /// `"http"`, `"tcp"` or `"grpc"`.
        r#type: CheckKind,
        /// The name that Consul shows.
        name: Option<String>,
        /// Falls back on the service's port.
        port: Option<String>,
        /// For `http`: the path, with any query.
        path: String = "/",
        /// For `http`: the method.
        method: String = "GET",
        /// For `http`: `"http"` or `"https"`.
        protocol: Protocol = "http",
        /// For `grpc`: the service to ask about.
        grpc_service: Option<String>,
        /// For `grpc`: whether to use TLS.
        grpc_use_tls: bool = false,
        /// Accepts any certificate.
        tls_skip_verify: bool = false,
        /// The time between two checks.
        interval: Duration = "10s",
        /// The time that one check may take.
        timeout: Duration = "2s",
    }
}

choice! {
    pub enum CheckKind { Http = "http", Tcp = "tcp", Grpc = "grpc" }
}

choice! {
    pub enum Protocol { Http = "http", Https = "https" }
}

/// What a valid config asks for.
pub enum Role<'a> {
    Process { command: &'a str },
    Companion,
}

impl TaskOptions {
    /// Checks the rules that span several options.
    pub fn role(&self) -> Result<Role<'_>> {
        let role = match (self.command.as_deref().map(str::trim), &self.serve[..]) {
            (None | Some(""), []) => {
                bail!(
                    "nothing to run: set command = \"/path/to/program\", or serve = [\"task\"] for a companion"
                )
            }
            (Some(command), []) => Role::Process { command },
            (None, _) => Role::Companion,
            (Some(_), _) => bail!("a companion runs no process: remove either command or serve"),
        };
        ensure!(self.serve.len() <= MOST_ENTRIES, "serve: name at most {MOST_ENTRIES} tasks");
        ensure!((0..=1000).contains(&self.oom_score_adj), "oom_score_adj: use a number from 0 to 1000");
        if let Some(token) = &self.consul {
            token.check(&role).context("consul")?;
        }
        Ok(role)
    }

    pub fn wants_host_namespace(&self) -> bool {
        [self.pid_mode, self.ipc_mode].contains(&Some(NamespaceMode::Host))
    }
}

impl Default for TokenOptions {
    fn default() -> Self {
        super::decode([]).expect("every option of the consul block has a default")
    }
}

impl TokenOptions {
    pub fn change_mode(&self) -> ChangeMode {
        match self.endpoint {
            Some(_) => ChangeMode::Noop,
            None => self.change_mode.unwrap_or(ChangeMode::Restart),
        }
    }

    pub fn splay(&self) -> Duration {
        self.splay.unwrap_or(if self.change_mode() == ChangeMode::Restart {
            Duration::from_secs(5)
        } else {
            Duration::ZERO
        })
    }

    pub fn sets_variables(&self) -> bool {
        self.env.unwrap_or(self.endpoint.is_some() || self.change_mode() == ChangeMode::Restart)
    }

    fn check(&self, role: &Role) -> Result<()> {
        let wants_notice = self.change_mode.is_some_and(|mode| mode != ChangeMode::Noop)
            || self.change_signal.is_some()
            || self.change_script.is_some();
        ensure!(
            self.endpoint.is_none() || !wants_notice,
            "with an endpoint the task's key never changes: remove change_mode, change_signal and change_script"
        );
        for (mode, word, option, is_set) in [
            (ChangeMode::Signal, "signal", "change_signal = \"SIGHUP\"", self.change_signal.is_some()),
            (
                ChangeMode::Script,
                "script",
                "change_script { command = \"...\" }",
                self.change_script.is_some(),
            ),
        ] {
            ensure!(is_set || self.change_mode() != mode, "change_mode is {word:?}: add {option}");
            ensure!(
                !is_set || self.change_mode() != ChangeMode::Restart,
                "change_{word} is set, but the task would be restarted: add change_mode = {word:?}"
            );
        }
        let most = self
            .service
            .iter()
            .map(|service| service.check.len())
            .chain([self.file.len(), self.service.len()]);
        ensure!(most.max() <= Some(MOST_ENTRIES), "use at most {MOST_ENTRIES} file, service or check blocks");
        self.check_files(role).context("file")?;
        match role {
            Role::Process { .. } => ensure!(
                self.uid.is_none() && self.gid.is_none() && self.perms.is_none(),
                "uid, gid and perms go with serve: remove them, as this task's files belong to its user"
            ),
            Role::Companion => {
                ensure!(
                    self.change_mode.is_none_or(|mode| mode == ChangeMode::Restart)
                        && self.splay.is_none()
                        && self.env.is_none(),
                    "with serve, Nomad gives the notice: move change_mode, splay and env to the served task's template"
                );
                ensure!(
                    self.service.is_empty() && !self.connect,
                    "service and connect need a task on this driver: use Nomad's own service block in the served task"
                );
            }
        }
        Ok(())
    }

    fn check_files(&self, role: &Role) -> Result<()> {
        let ours = [
            "consul_token",
            "consul.env",
            "consul.sock",
            "keeper_token",
            "si_token",
            "envoy_bootstrap.json",
            "nomad_token",
        ];
        let mut taken: BTreeSet<_> = ours.iter().map(|name| Path::new("secrets").join(name)).collect();
        for FileOptions { destination, data } in &self.file {
            let path: &Path = destination;
            let is_jwt = path.starts_with("secrets") && path.extension().is_some_and(|end| end == "jwt");
            ensure!(
                !is_jwt && taken.insert(path.to_owned()),
                "{path:?} is already written; choose another destination"
            );
            if let Some(other) = taken
                .iter()
                .find(|other| *other != path && (other.starts_with(path) || path.starts_with(other)))
            {
                bail!("{path:?} and {other:?} cannot both be files; choose another destination");
            }
            ensure!(
                data.len() <= LARGEST_FILE,
                "the data for {path:?} is over 256 KiB; move the rest to a template"
            );
            ensure!(
                matches!(role, Role::Process { .. }) || path.starts_with("secrets"),
                "a served task's token stays in its secrets/: change the destination {path:?}"
            );
        }
        Ok(())
    }
}

impl CheckOptions {
    pub fn scheme(&self) -> &'static str {
        if self.protocol == Protocol::Https { "https" } else { "http" }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::config::decode;

    fn refusal(config: Json) -> String {
        let options = decode::<TaskOptions>(&rmp_serde::to_vec(&config).unwrap());
        format!("{:#}", options.and_then(|options| options.role().map(drop)).unwrap_err())
    }

    #[test]
    fn a_refusal_names_the_option_and_the_fix() {
        let with = |consul: Json| json!({"command": "x", "consul": consul});
        let file = |destination| json!({"destination": destination, "data": ""});
        for (config, expected) in [
            (json!({"command": " "}), "set command"),
            (json!({"command": "x", "serve": ["a"]}), "remove either"),
            (json!({"serve": ["../x"]}), "serve: \"../x\" is not a name"),
            (
                json!({"command": "x", "logs": {"max_files": "0.1"}}),
                "logs: max_files: \"0.1\" is not a whole number",
            ),
            (
                with(json!({"change_mode": "reload"})),
                "consul: change_mode: \"reload\" is not known; use one of",
            ),
            (with(json!({"change_mode": "Signal"})), "add change_signal"),
            (with(json!({"endpoint": "0.0.0.0:8500"})), "not a loopback address"),
            (with(json!({"endpoint": "8500"})), "like \"127.0.0.1:8500\""),
            (with(json!({"endpoint": " Socket", "change_mode": "restart"})), "remove change_mode"),
            (with(json!({"change_signal": "hup"})), "add change_mode = \"signal\""),
            (with(json!({"file": [{"data": "x"}]})), "consul: file: destination: this option is required"),
            (with(json!({"file": [file("secrets/consul_token")]})), "already written"),
            (with(json!({"file": [file("local/a"), file("./local/a")]})), "already written"),
            (with(json!({"file": [file("local/a"), file("local/a/b")]})), "cannot both be files"),
            (json!({"serve": ["a"], "consul": {"file": [file("local/a")]}}), "stays in its secrets/"),
        ] {
            let message = refusal(config);
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn only_a_restart_gets_a_splay_and_the_variables_by_default() {
        let restart = TokenOptions::default();
        assert_eq!((restart.splay(), restart.sets_variables()), (Duration::from_secs(5), true));
        let noop = TokenOptions { change_mode: Some(ChangeMode::Noop), ..restart };
        assert_eq!((noop.splay(), noop.sets_variables()), (Duration::ZERO, false));
    }
}
