//! Starting a task: check all that can be checked, get the token, and only then run anything.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use rustix::fs::OFlags;

use super::charter::Charter;
use super::node::Node;
use super::running::{Kind, Phase, TASK_FILE, Task, TaskRecord};
use super::spec::{Spec, run_key};
use super::tenant::move_out;
use super::tokens::Lease;
use super::{companion, environment};
use crate::config::{LogCollection, Role};
use crate::consul::Token;
use crate::dir::Dir;
use crate::fault::{Cause, Fault};
use crate::identity::Command;
use crate::sandbox::{Cgroup, Plan, SandboxRequest};
use crate::supervisor::{self, Exit, Launch, Logs};
use crate::task_dir::{self, Gate, IdentityNames, TOKEN_FILE};

/// How long a fault that may pass is tried again, before Nomad's restart policy takes over.
const LOGIN_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    MayPass(String),
    #[error("{0:#}")]
    Lasting(#[from] anyhow::Error),
}

impl From<Fault> for StartError {
    fn from(fault: Fault) -> Self {
        let message = format!("no Consul token: {fault}");
        if fault.is_transient() { Self::MayPass(message) } else { Self::Lasting(anyhow!(message)) }
    }
}

/// Whose business a task's token is.
enum Custody {
    Ours(Box<Charter>),
    Nomads,
    Nobodys { is_proxy: bool },
}

impl Node {
    pub async fn start(self: &Arc<Self>, spec: Spec) -> Result<(), StartError> {
        let key = run_key(&spec.id);
        // Nomad repeats a start that the last plugin did not answer.
        if let Some(task) = self.find(&spec.id) {
            match task.known_phase().await {
                Phase::Lost => self.destroy(&spec.id).await,
                phase => return started(phase),
            }
        }
        // A start that the last agent never heard the end of.
        for earlier in self.runs_in(&spec.dir) {
            self.destroy_run(&earlier).await;
        }
        let task = match spec.options.role()? {
            Role::Companion => {
                let record = self.record(
                    &spec,
                    Kind::Companion { served: companion::prepare(&spec, &self.tokens).await? },
                );
                self.enrol(key.clone(), record, None).await?
            }
            Role::Process { command } => {
                let argv = [command.to_owned()].into_iter().chain(spec.options.args.clone()).collect();
                self.start_process(Arc::new(spec), argv).await?
            }
        };
        let outcome = started(task.known_phase().await);
        if outcome.is_err() {
            self.destroy_run(&key).await;
        }
        outcome
    }

    async fn start_process(
        self: &Arc<Self>,
        spec: Arc<Spec>,
        argv: Vec<String>,
    ) -> Result<Arc<Task>, StartError> {
        let (node, planned) = (self.clone(), spec.clone());
        let (plan, custody) = crate::blocking(move || node.plan(&planned)).await?;
        let lease = match custody {
            Custody::Ours(charter) => Some(self.tokens.open(*charter)),
            other => {
                self.start_without_token(&spec, other).await?;
                None
            }
        };
        let launched = self.launch(&spec, argv, plan, lease.as_deref()).await;
        if let (Err(_), Some(lease)) = (&launched, lease) {
            move_out(&lease).await;
        }
        launched
    }

    fn plan(&self, spec: &Spec) -> Result<(Plan, Custody)> {
        ensure!(
            !Gate(&spec.dir).is_up(),
            "a task on this driver keeps its own token: remove it from the companion's serve"
        );
        let task_dir = spec.dir.path();
        let request = SandboxRequest {
            options: &spec.options,
            user: self.users.resolve(&spec.user, &task_dir, &self.options)?,
            task_dir: &task_dir,
            cgroup: Cgroup::find(&spec.cpuset_cgroup, &spec.owner.alloc_id, &spec.dir.task),
            network: spec.network.clone(),
            dns: spec.dns.as_ref(),
            volumes: &spec.volumes,
        };
        let plan = Plan::new(request, &self.options, &self.state_dir)?;
        if let Some(cgroup) = &plan.cgroup {
            // Nomad uses one cgroup for all runs of a task, and does not empty it in between.
            cgroup.empty()?;
            cgroup.limit(&spec.limits)?;
        }
        make_executable(spec);

        let proxy_has_token = task_dir::proxy_token(&spec.dir)?;
        let custody = if spec.options.consul.is_some() || IdentityNames::named(None).is_in(&spec.dir) {
            let options = spec.options.consul.clone().unwrap_or_default();
            Custody::Ours(Box::new(Charter::for_process(
                spec,
                &options,
                &plan.user,
                proxy_has_token.is_some(),
            )?))
        } else if proxy_has_token.unwrap_or_else(|| spec.dir.has(TOKEN_FILE)) {
            Custody::Nomads
        } else {
            Custody::Nobodys { is_proxy: proxy_has_token.is_some() }
        };
        Ok((plan, custody))
    }

    async fn start_without_token(&self, spec: &Spec, custody: Custody) -> Result<(), StartError> {
        let identity = IdentityNames::named(None).block();
        match custody {
            Custody::Nomads => {
                let message = format!(
                    "The Consul token that Nomad gave this task is not kept alive. For one that is, add {identity}"
                );
                self.tokens.events.emit(&spec.owner.alloc_id, &spec.dir.task, message);
            }
            Custody::Nobodys { is_proxy: true } => match self.consul().local().agent.replication().await {
                Err(fault) if fault.cause == Cause::AclsDisabled => {}
                Err(fault) if fault.is_transient() => return Err(fault.into()),
                _ => Err(anyhow!(
                    "this proxy would start with an empty x-consul-token: add {identity} to its sidecar_task, which takes \
                     Nomad 1.11.1 or later"
                ))?,
            },
            _ => {}
        }
        Ok(())
    }

    async fn launch(
        self: &Arc<Self>,
        spec: &Spec,
        argv: Vec<String>,
        plan: Plan,
        lease: Option<&Lease>,
    ) -> Result<Arc<Task>, StartError> {
        let token = match lease {
            Some(lease) => Some(first_token(lease).await?),
            None => None,
        };
        let variables = lease.zip(token.as_ref()).map(|(lease, token)| lease.holder.charter.variables(token));
        let denied = [&self.options.denied_envvars[..], &spec.options.denied_envvars].concat();
        let key = run_key(&spec.id);
        let kind = Kind::Process {
            token_file: lease.map(|lease| lease.holder.file.clone()),
            cgroup: plan.cgroup.clone(),
            deregister_delay: spec
                .options
                .consul
                .as_ref()
                .map(|consul| consul.deregister_delay)
                .unwrap_or_default(),
        };
        let launch = Launch {
            run_dir: self.tokens.link(&key).0,
            argv,
            env: environment::complete(spec.env.clone(), &plan, variables, &denied),
            accessor: token.map(|token| token.accessor),
            logs: Logs {
                alloc_dir: spec.dir.alloc_dir.clone(),
                task: spec.dir.task.clone(),
                is_disabled: !spec.has_logs,
                rotation: (self.options.log_collection == LogCollection::Driver).then_some(spec.options.logs),
            },
            plan,
        };
        self.enrol(key, self.record(spec, kind), Some(launch)).await
    }

    fn record(&self, spec: &Spec, kind: Kind) -> TaskRecord {
        TaskRecord { boot: self.tokens.boot.clone(), owner: spec.owner.clone(), dir: spec.dir.clone(), kind }
    }

    /// The record comes first, so that no process ever runs unknown to a later plugin.
    async fn enrol(
        self: &Arc<Self>,
        key: String,
        record: TaskRecord,
        launch: Option<Launch>,
    ) -> Result<Arc<Task>, StartError> {
        let (node, link) = (self.clone(), self.tokens.link(&key));
        let _turn = self.spawns.acquire().await;
        let enrolled = crate::blocking(move || {
            let create = || -> Result<()> {
                std::fs::create_dir(&link.0).with_context(|| format!("cannot create {:?}", link.0))?;
                link.records()?.write(TASK_FILE, &record)?;
                let label = format!("{:.8}/{}", record.owner.alloc_id, record.dir.task);
                launch.map_or(Ok(()), |launch| {
                    supervisor::spawn(&launch, link.listen()?, node.blank()?.as_deref(), &label)
                })
            };
            create().inspect_err(|_| _ = std::fs::remove_dir_all(&link.0)).map(|()| record)
        });
        Ok(self.adopt(key, enrolled.await.map_err(|error| StartError::MayPass(format!("{error:#}")))?))
    }
}

fn started(phase: Phase) -> Result<(), StartError> {
    match phase {
        Phase::Ended(Exit::Failed(reason)) => Err(anyhow!(reason).into()),
        Phase::Lost => Err(StartError::MayPass("the task's supervisor was killed as it started".into())),
        _ => Ok(()),
    }
}

async fn first_token(lease: &Lease) -> Result<Token, Fault> {
    let settled = lease.until(|machine| match machine.fault() {
        Some(fault) if !fault.is_transient() => Some(Err(fault.clone())),
        _ => machine.delivered().cloned().map(Ok),
    });
    let token = tokio::time::timeout(LOGIN_PATIENCE, settled).await.unwrap_or_else(|_| {
        let fault = lease.inspect(|machine| machine.fault().cloned());
        Err(fault.unwrap_or_else(|| Cause::Unreachable.because("Consul has not answered the login in 20 s")))
    })?;
    lease.command(Command::Taken);
    Ok(token)
}

/// Artifacts and templates arrive without execute bits, and Nomad's own drivers add them.
fn make_executable(spec: &Spec) {
    let command = Path::new(spec.options.command.as_deref().unwrap_or_default().trim());
    let task = Path::new(&spec.dir.task);
    let candidates = match command.strip_prefix(&spec.dir.alloc_dir) {
        Ok(on_host) => vec![on_host.to_owned()],
        Err(_) => {
            let inside = command.strip_prefix("/task").or(command.strip_prefix("/")).unwrap_or(command);
            let shared = inside.starts_with("alloc").then(|| inside.to_owned());
            shared.into_iter().chain([task.join("local").join(inside), task.join(inside)]).collect()
        }
    };
    let Ok(alloc) = Dir::open(&spec.dir.alloc_dir) else { return };
    let own = candidates.iter().filter(|path| path.starts_with(task) || path.starts_with("alloc"));
    if let Some((file, metadata)) =
        own.into_iter().find_map(|path| alloc.open_file(path, OFlags::RDONLY).ok())
    {
        let mode = metadata.mode() & 0o777;
        let _ = file.set_permissions(PermissionsExt::from_mode(mode | (mode & 0o444) >> 2));
    }
}
