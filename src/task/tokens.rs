//! All the leases of this node. A lease outlives its task until its last token is logged out.

use std::collections::{BTreeSet, HashMap};
use std::convert::Infallible;
use std::future::pending;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::charter::Charter;
use super::events::Events;
use super::link::Link;
use super::tenant::{Tenant, TokenRecord};
use crate::identity::{self, Command, Ledger, Shared, Stage};
use crate::secret::Secret;
use crate::state::{Records, TASKS, TOKENS};
use crate::task_dir::{Gate, Overwrites};
use crate::time::{Pacer, Rate};

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub type Lease = identity::Lease<Tenant>;

pub struct Tokens {
    pub shared: Arc<Shared>,
    pub events: Arc<Events>,
    pub records: Records,
    /// Stored moments mean nothing after a reboot.
    pub boot: String,
    tasks_dir: PathBuf,
    leases: Mutex<HashMap<String, Arc<Lease>>>,
    overwrites: Arc<Overwrites>,
    check_reads: Pacer,
}

impl Tokens {
    pub fn new(state_dir: &Path, shared: Arc<Shared>, events: Arc<Events>) -> Result<Arc<Self>> {
        let overwrites = Arc::new(Overwrites::new()?);
        let watching = overwrites.clone();
        tokio::spawn(async move { watching.run().await });
        Ok(Arc::new(Self {
            shared,
            events,
            overwrites,
            records: Records::open(&state_dir.join(TOKENS))?,
            boot: std::fs::read_to_string("/proc/sys/kernel/random/boot_id")
                .context("cannot read the boot id")?
                .trim()
                .into(),
            tasks_dir: state_dir.join(TASKS),
            leases: Mutex::default(),
            check_reads: Pacer::new(Rate::new(Duration::from_secs(1), 1)),
        }))
    }

    pub fn link(&self, run: &str) -> Link {
        Link(self.tasks_dir.join(run))
    }

    pub fn all(&self) -> Vec<Arc<Lease>> {
        self.leases.lock().values().cloned().collect()
    }

    pub fn get(&self, file: &str) -> Option<Arc<Lease>> {
        self.leases.lock().get(file).cloned()
    }

    pub fn open(self: &Arc<Self>, charter: Charter) -> Arc<Lease> {
        let file = format!("{}-{:08x}.json", charter.owner.alloc_id, fastrand::u32(..));
        self.run(file, charter, Ledger::default(), None)
    }

    /// Takes up a lease of an earlier plugin.
    pub fn resume(self: &Arc<Self>, file: &str) -> Result<()> {
        let Some(record) = self.records.read::<TokenRecord>(file)? else { return Ok(()) };
        let TokenRecord { boot, charter, mut ledger, spare_jwt } = record;
        if boot != self.boot {
            ledger.after_reboot();
        } else {
            self.shared.consul.watchers().for_each(|watcher| watcher.wait_out_predecessor());
        }
        self.run(file.into(), charter, ledger, spare_jwt);
        Ok(())
    }

    fn run(
        self: &Arc<Self>,
        file: String,
        charter: Charter,
        ledger: Ledger,
        spare_jwt: Option<Secret>,
    ) -> Arc<Lease> {
        let tenant = Tenant {
            file: file.clone(),
            charter,
            spare_jwt: spare_jwt.into(),
            has_left: false.into(),
            tokens: self.clone(),
        };
        let lease = Arc::new(Lease::new(tenant, ledger, self.shared.clone()));
        self.leases.lock().insert(file.clone(), lease.clone());
        let (tokens, running) = (self.clone(), lease.clone());
        tokio::spawn(async move {
            tokio::select! {
                // The watch is in place before the first write, so no overwrite falls between them.
                biased;
                never = tokens.undo_overwrites(&running) => match never {},
                () = running.run() => {}
                never = tokens.report_failing_checks(&running) => match never {},
                never = admit_latecomers(&running) => match never {},
            }
            tokens.leases.lock().remove(&file);
        });
        lease
    }

    async fn undo_overwrites(&self, lease: &Lease) -> Infallible {
        let mut watch = match self.overwrites.watch(&lease.holder.charter.dir) {
            Ok(watch) => watch,
            Err(error) => {
                if lease.inspect(|machine| machine.ledger().stage < Stage::Closed) {
                    tracing::warn!("Nomad could overwrite a token unnoticed: {error:#}");
                }
                return pending().await;
            }
        };
        loop {
            watch.next().await;
            lease.command(Command::Rewrite);
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Nomad does not see our checks, so their failures would otherwise show only in Consul.
    async fn report_failing_checks(&self, lease: &Lease) -> Infallible {
        let services = &lease.holder.charter.services;
        if services.iter().all(|service| service.checks.is_empty()) {
            return pending().await;
        }
        let mut reported = BTreeSet::new();
        loop {
            sleep(CHECK_INTERVAL).await;
            self.check_reads.turn().await;
            let token = lease.inspect(|machine| {
                machine.delivered().filter(|_| machine.ledger().stage == Stage::Running).cloned()
            });
            let Some(token) = token else { continue };
            let Ok(failing) =
                Box::pin(self.shared.consul.local().agent.failing_checks(&token, services)).await
            else {
                continue;
            };
            for (_, check) in failing.iter().filter(|(id, _)| !reported.contains(*id)) {
                // Its output stays in Consul: it quotes the task's reply, which could hold a secret.
                lease.holder.emit(format!(
                    "Check {:?} of service {:?} is critical; Consul has its output",
                    check.name, check.service_name
                ));
            }
            reported = failing.into_keys().collect();
        }
    }
}

async fn admit_latecomers(lease: &Lease) -> Infallible {
    if lease.holder.charter.is_served() {
        lease.until(|machine| machine.delivered().map(drop)).await;
        for millis in [50, 500, 5000] {
            sleep(Duration::from_millis(millis)).await;
            Gate(&lease.holder.charter.dir).admit();
        }
    }
    pending().await
}
