//! A task as a [`Holder`]: where its JWT is, where its token goes and how it is told.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::charter::{Change, Charter, Recipient};
use super::exec::Session;
use super::link::ANSWER_TIMEOUT;
use super::tokens::{Lease, Tokens};
use crate::config::ScriptOptions;
use crate::consul::{Owner, Service, Token};
use crate::fault::Fault;
use crate::identity::{Command, Holder, Ledger, Policy, Report};
use crate::secret::Secret;
use crate::supervisor::{Exit, Notice, Request};
use crate::task_dir::Files;

/// `tokens/<id>.json`
#[derive(Serialize, Deserialize)]
pub struct TokenRecord<C = Charter, L = Ledger> {
    pub boot: String,
    pub charter: C,
    pub ledger: L,
    pub spare_jwt: Option<Secret>,
}

pub struct Tenant {
    pub file: String,
    pub charter: Charter,
    /// Deregistering may take a login after Nomad has removed the task's `secrets/`.
    pub spare_jwt: Mutex<Option<Secret>>,
    /// Held during each write. Once it is set, the files are no longer ours.
    pub has_left: Mutex<bool>,
    pub tokens: Arc<Tokens>,
}

/// Closes the lease of a process that has ended or never ran. Nomad may start the next run after this.
pub async fn move_out(lease: &Arc<Lease>) {
    lease.command(Command::Close);
    if lease.holder.charter.files.connect {
        let lease = lease.clone();
        crate::blocking(move || {
            *lease.holder.has_left.lock() = true;
            // It fails if Nomad has removed the directory, and then there is no next run.
            let _ = Files::give_back_si_token(&lease.holder.charter.dir);
        })
        .await;
    }
}

impl Tenant {
    pub fn emit(&self, message: impl Into<String>) {
        self.tokens.events.emit(&self.charter.owner.alloc_id, &self.charter.owner.task, message);
    }

    /// A script that fails is reported and not run again, as with a template's.
    async fn run_script(&self, run: &str, script: &ScriptOptions, token: &Token) -> Result<()> {
        let argv = [&script.command].into_iter().chain(&script.args).cloned().collect();
        let link = self.tokens.link(run);
        match Session::open(&link, argv, false, self.charter.variables(token))
            .await?
            .finish(script.timeout)
            .await?
        {
            (Exit::Code { code: 0, .. }, _) => Ok(()),
            // Its output stays out of the event, since it could hold the token.
            (Exit::Code { code, .. }, _) => bail!("it exited with {code}"),
            (Exit::Signal { signal, .. }, _) => bail!("it was ended by signal {signal}"),
            (Exit::Failed(reason), _) => bail!(reason),
        }
    }
}

impl Holder for Tenant {
    fn owner(&self) -> &Owner {
        &self.charter.owner
    }

    fn auth_method(&self) -> Option<&str> {
        self.charter.auth_method.as_deref()
    }

    fn services(&self) -> &[Service] {
        &self.charter.services
    }

    fn policy(&self) -> Policy {
        self.charter.policy
    }

    fn jwt(&self) -> Result<Secret, Fault> {
        let Charter { identity, dir, owner, services, .. } = &self.charter;
        let read = identity.read(dir, &owner.alloc_id).map(|jwt| jwt.text);
        let mut spare = self.spare_jwt.lock();
        if !services.is_empty() && read.is_ok() {
            *spare = read.clone().ok();
        }
        read.or_else(|fault| spare.clone().filter(|_| !identity.is_in(dir)).ok_or(fault))
    }

    fn write(&self, token: &Token) -> Result<()> {
        let Charter { files, dir, identity, .. } = &self.charter;
        let has_left = self.has_left.lock();
        if *has_left { Ok(()) } else { files.write(dir, identity, &token.secret) }
    }

    fn notify<'a>(&'a self, token: &'a Token) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            match &self.charter.recipient {
                Recipient::Process { run, change: Change::Notice(notice), .. } => {
                    let ending =
                        if let Notice::Restart(ending) = notice { ending.timeout } else { Duration::ZERO };
                    let (accessor, variables) = (token.accessor.clone(), self.charter.variables(token));
                    let request = Request::Notify { accessor, notice: *notice, variables };
                    self.tokens.link(run).ask(&request, ending + ANSWER_TIMEOUT).await?;
                }
                Recipient::Process { run, change: Change::Script(script), .. } => {
                    if let Err(error) = self.run_script(run, script, token).await {
                        self.emit(format!("The change_script for the new Consul token failed: {error:#}"));
                    }
                }
                Recipient::Process { change: Change::Noop, .. } => {}
                // Until it is back no template renders, and the task goes on with the old token.
                Recipient::Served { .. } => {
                    ensure!(self.tokens.events.are_heard(), "the Nomad agent is away")
                }
            }
            Ok(())
        })
    }

    fn report(&self, report: Report) {
        let Owner { alloc_id, task, .. } = &self.charter.owner;
        let message = match &report {
            Report::Replaced(reason) => {
                let notice = match &self.charter.recipient {
                    Recipient::Process { change: Change::Notice(Notice::Restart(_)), .. } => {
                        "; restarted the process".into()
                    }
                    Recipient::Process { change: Change::Notice(Notice::Signal(signal)), .. } => {
                        format!("; sent {}", signal.0)
                    }
                    Recipient::Process { change: Change::Script(_), .. } => "; ran the change_script".into(),
                    _ => String::new(),
                };
                format!("Consul token replaced because {reason}{notice}")
            }
            Report::Degraded(fault) => {
                format!("Consul token of task {task:?} degraded, still trying: {fault}")
            }
            Report::Recovered => format!("Consul token of task {task:?} recovered"),
            Report::Abandoned(fault) => {
                let ids: Vec<_> =
                    self.services().iter().map(|service| format!("-id={}", service.id)).collect();
                format!(
                    "Gave up deregistering, so run `consul services deregister` with {}: {fault}",
                    ids.join(" and ")
                )
            }
        };
        if let (Recipient::Served { companion }, Report::Degraded(_) | Report::Recovered) =
            (&self.charter.recipient, &report)
        {
            self.tokens.events.emit(alloc_id, companion, &message);
        }
        self.emit(message);
    }

    fn store(&self, ledger: &Ledger) -> Result<()> {
        // The last moment at which a fresh JWT is sure to be had is when the stop is recorded.
        if ledger.advertised {
            let _ = self.jwt();
        }
        let (boot, spare_jwt) = (self.tokens.boot.clone(), self.spare_jwt.lock().clone());
        self.tokens
            .records
            .write(&self.file, &TokenRecord { boot, charter: &self.charter, ledger, spare_jwt })
    }

    fn finish(&self) {
        self.tokens.records.remove(&self.file);
    }
}
