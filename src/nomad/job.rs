//! The parts of a job that `doctor` looks at, as Nomad's JSON has them. Times are in nanoseconds.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Deserializer};
use serde_json::Value as Json;

use crate::env::variable;

/// Declares parts of a job. Go writes null for whatever is unset, lists included.
macro_rules! parts {
    ($(pub struct $part:ident { $($(#[$meta:meta])* $field:ident: $type:ty,)+ })+) => {$(
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        pub struct $part {
            $($(#[$meta])* #[serde(deserialize_with = "or_default")] pub $field: $type,)+
        }
    )+};
}

pub(super) fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(
    from: D,
) -> Result<T, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

parts! {
    pub struct Job {
        #[serde(rename = "ID")]
        id: String,
        namespace: String,
        version: u64,
        r#type: String,
        periodic: Option<Json>,
        parameterized_job: Option<Json>,
        #[serde(rename = "ParentID")]
        parent_id: String,
        datacenters: Vec<String>,
        node_pool: String,
        task_groups: Vec<Group>,
    }

    pub struct Group {
        name: String,
        tasks: Vec<Task>,
        services: Vec<Service>,
        networks: Vec<Network>,
        shutdown_delay: u64,
        consul: Option<Json>,
    }

    pub struct Network {
        mode: String,
        dynamic_ports: Vec<Port>,
        reserved_ports: Vec<Port>,
    }

    pub struct Port {
        label: String,
    }

    pub struct Task {
        name: String,
        driver: String,
        user: String,
        config: Json,
        env: BTreeMap<String, String>,
        kill_signal: String,
        kill_timeout: u64,
        shutdown_delay: u64,
        artifacts: Vec<Artifact>,
        dispatch_payload: Option<Json>,
        volume_mounts: Vec<VolumeMount>,
        identities: Vec<IdentityBlock>,
        templates: Vec<Template>,
        services: Vec<Service>,
        lifecycle: Lifecycle,
        consul: Option<Json>,
    }

    pub struct Artifact {
        relative_dest: String,
    }

    pub struct VolumeMount {
        destination: String,
        propagation_mode: String,
        #[serde(rename = "SELinuxLabel")]
        selinux_label: String,
    }

    pub struct IdentityBlock {
        name: String,
        audience: Vec<String>,
        env: bool,
        file: bool,
        filepath: String,
        #[serde(rename = "TTL")]
        ttl: u64,
        change_mode: String,
    }

    pub struct Template {
        source_path: String,
        dest_path: String,
        embedded_tmpl: String,
        change_mode: String,
    }

    pub struct Lifecycle {
        hook: String,
        sidecar: bool,
    }

    pub struct Service {
        name: String,
        task_name: String,
        provider: String,
        checks: Vec<Json>,
        identity: Option<IdentityBlock>,
        connect: Json,
    }
}

pub struct JobFile {
    pub job: Job,
    pub(super) whole: Json,
}

impl JobFile {
    /// Has `nomad` parse the file, so that its variables and functions mean what they do in `nomad job run`.
    pub fn read(path: &str, flags: &[String]) -> Result<Self> {
        let mut nomad = Command::new("nomad");
        nomad.args(["job", "run", "-output"]).args(flags);
        // It asks no agent, but refuses an address with no scheme, which we take.
        nomad.env_remove("NOMAD_ADDR");
        if path.ends_with(".json") {
            nomad.arg("-json");
        }
        let output = nomad.args(["--", path]).stdin(Stdio::inherit()).output();
        let output = output.context("cannot run `nomad`, which parses job files; put it on PATH")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        let whole = serde_json::from_slice::<Json>(&output.stdout)?["Job"].take();
        let mut job = Job::deserialize(&whole)?;
        if job.namespace.is_empty() {
            job.namespace = variable("NOMAD_NAMESPACE").unwrap_or("default".into());
        }
        Ok(Self { job, whole })
    }
}

impl Job {
    pub fn is_batch(&self) -> bool {
        matches!(&*self.r#type, "batch" | "sysbatch")
    }

    /// It is dispatched or periodic, or is a run of such a job.
    pub fn runs_as_child(&self) -> bool {
        self.periodic.is_some() || self.parameterized_job.is_some() || !self.parent_id.is_empty()
    }
}

impl Task {
    /// The identity that Nomad itself logs in to Consul with.
    pub fn nomads_identity(&self) -> Option<&IdentityBlock> {
        self.identities.iter().find(|identity| identity.is_nomads())
    }
}

impl IdentityBlock {
    pub fn is_nomads(&self) -> bool {
        self.name == "consul_default"
    }

    /// Whether Nomad signals or restarts the task at each renewal of the JWT.
    pub fn disturbs_task(&self) -> bool {
        !matches!(self.change_mode.as_str(), "" | "noop")
    }
}

impl Template {
    /// That is Nomad's default.
    pub fn restarts_task(&self) -> bool {
        matches!(self.change_mode.as_str(), "" | "restart")
    }
}

impl Service {
    pub fn is_in_consul(&self) -> bool {
        self.provider != "nomad"
    }
}

impl Group {
    pub fn has_own_network(&self) -> bool {
        self.networks.iter().any(|network| !matches!(&*network.mode, "" | "host"))
    }

    /// Those of the group and those of its tasks.
    pub fn all_services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().chain(self.tasks.iter().flat_map(|task| &task.services))
    }
}
