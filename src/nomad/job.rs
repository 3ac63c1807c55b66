//! The parts of a job that bear on Consul tokens, as Nomad's JSON has them.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

/// Declares parts of a job. Go writes null for whatever is unset, lists included.
macro_rules! parts {
    ($(pub struct $part:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)+ })+) => {$(
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub struct $part {
            $($(#[$meta])* #[serde(deserialize_with = "or_default")] pub $field: $type,)+
        }
    )+};
}

fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

parts! {
    pub struct Job {
        version: u64,
        task_groups: Vec<Group>,
    }

    pub struct Group {
        name: String,
        tasks: Vec<Task>,
        services: Vec<Service>,
        networks: Vec<Network>,
        consul: Option<Json>,
    }

    pub struct Network {
        mode: String,
    }

    pub struct Task {
        name: String,
        driver: String,
        config: Json,
        identities: Vec<IdentityBlock>,
        templates: Vec<Template>,
        services: Vec<Service>,
        lifecycle: Lifecycle,
        consul: Option<Json>,
    }

    pub struct IdentityBlock {
        name: String,
        file: bool,
        filepath: String,
        #[serde(rename = "TTL")]
        ttl: i64,
        change_mode: String,
    }

    pub struct Template {
        source_path: String,
        dest_path: String,
        embedded_tmpl: String,
    }

    pub struct Lifecycle {
        hook: String,
        sidecar: bool,
    }

    pub struct Service {
        name: String,
        provider: String,
        checks: Vec<Json>,
        identity: Option<Json>,
        connect: Json,
    }
}

impl Job {
    /// Has `nomad` parse the file, so that its variables and functions mean what they do in `nomad job run`.
    pub fn from_file(path: &str, flags: &[String]) -> Result<Self> {
        let mut nomad = Command::new("nomad");
        nomad.args(["job", "run", "-output"]).args(flags);
        if path.ends_with(".json") {
            nomad.arg("-json");
        }
        let output = nomad.args(["--", path]).stdin(Stdio::inherit()).output();
        let output = output.context("cannot run `nomad`, which parses job files; put it on PATH")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(Self::deserialize(&serde_json::from_slice::<Json>(&output.stdout)?["Job"])?)
    }
}

impl IdentityBlock {
    /// Whether Nomad signals or restarts the task at each renewal of the JWT.
    pub fn disturbs_task(&self) -> bool {
        !matches!(self.change_mode.as_str(), "" | "noop")
    }
}

impl Group {
    /// Those of the group and those of its tasks.
    pub fn all_services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().chain(self.tasks.iter().flat_map(|task| &task.services))
    }
}
