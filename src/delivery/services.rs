//! The consumer that keeps services in Consul's catalog, and gets them out of it.
//!
//! A Consul agent remembers the token that registered a service, and uses it for every later write to the
//! catalog. So a service is registered again with each new token. And since an agent accepts a deleted
//! token from its cache, and then fails to update the catalog in silence, a deregistration counts only if
//! the token is still alive after it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::consul::Consul;
use crate::credential::{Area, Credential, LONGEST_BACKOFF, TokenEvent};
use crate::fault::{Cause, Fault};
use crate::state::{Consumer, IssuedToken, Registration, ServiceEntry, ServicePhase, ServicesState, Token};
use crate::time::{Backoff, Moment};

/// After a stop, the refused logins or deregistrations before the services are given up.
const CLEANUP_REFUSALS: u32 = 12;
const DEREGISTER_TIMEOUT: Duration = Duration::from_secs(5);

pub trait Catalog {
    async fn register(&self, token: &Token, service: &Registration) -> Result<(), Fault>;
    /// Succeeds for a service that the agent does not know.
    async fn deregister(&self, token: &Token, service: &Registration) -> Result<(), Fault>;
    async fn is_alive(&self, token: &Token) -> Result<bool, Fault>;
}

impl Catalog for Consul {
    async fn register(&self, token: &Token, service: &Registration) -> Result<(), Fault> {
        self.local().agent.register(token, service).await
    }

    async fn deregister(&self, token: &Token, service: &Registration) -> Result<(), Fault> {
        self.local().agent.deregister(token, service).await
    }

    async fn is_alive(&self, token: &Token) -> Result<bool, Fault> {
        Consul::is_alive(self, token).await
    }
}

pub struct Services {
    inner: Mutex<Inner>,
    turn: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Inner {
    state: ServicesState,
    /// The serial of the token that the fields below are about.
    serial: Option<u32>,
    /// After a failure, no call is made before this is due.
    retry: Backoff,
    /// Why Consul denies these services, by id. They are left out until `denial_retry` is due.
    denied: BTreeMap<String, Fault>,
    denial_retry: Backoff,
    cleanup_refusals: u32,
    /// The process is up, so withdrawn services may return.
    is_advertised: bool,
    is_stopping: bool,
}

/// One call or a few, so that a stop never waits for more than the call in flight.
#[derive(Debug, PartialEq)]
enum Step {
    Register(Arc<Registration>),
    Deregister {
        service: Arc<Registration>,
        /// The agent may keep the service with another token, which may be dead.
        register_first: bool,
    },
    /// Checks that the token outlived the deregistrations.
    Verify,
    /// Makes the withdrawn services wanted again.
    Restore,
    /// Every service has the token, or is denied it.
    Idle,
}

impl Inner {
    fn next(&self, serial: u32) -> Step {
        if self.is_advertised && !self.state.withdrawn.is_empty() {
            return Step::Restore;
        }
        let entries = || self.state.entries.iter();
        for entry in entries() {
            let has_token = entry.registered_with == Some(serial);
            if entry.phase == ServicePhase::Unwanted
                || (entry.phase == ServicePhase::Deregistered && !has_token)
            {
                return Step::Deregister { service: entry.registration.clone(), register_first: !has_token };
            }
        }
        if entries().any(|entry| entry.phase == ServicePhase::Deregistered) {
            return Step::Verify;
        }
        for entry in entries().filter(|entry| entry.phase == ServicePhase::Wanted) {
            if entry.registered_with != Some(serial) && !self.denied.contains_key(&entry.registration.id) {
                return Step::Register(entry.registration.clone());
            }
        }
        Step::Idle
    }

    fn entry(&mut self, id: &str) -> Option<&mut ServiceEntry> {
        self.state.entries.iter_mut().find(|entry| entry.registration.id == id)
    }

    /// Returns the services that are to go.
    fn mark_unwanted(&mut self, is_affected: impl Fn(&Registration) -> bool) -> Vec<Arc<Registration>> {
        let mut going = Vec::new();
        for entry in &mut self.state.entries {
            if entry.phase == ServicePhase::Wanted && is_affected(&entry.registration) {
                entry.phase = ServicePhase::Unwanted;
                going.push(entry.registration.clone());
            }
        }
        self.retry = Backoff::default();
        self.denied.clear();
        going
    }

    fn restore(&mut self) {
        for registration in std::mem::take(&mut self.state.withdrawn) {
            self.state.entries.retain(|entry| entry.registration.id != registration.id);
            let entry = ServiceEntry { registration, phase: ServicePhase::Wanted, registered_with: None };
            self.state.entries.push(entry);
        }
    }

    /// So that a service that keeps failing holds up no other.
    fn move_to_back(&mut self, id: &str) {
        self.state.entries.sort_by_key(|entry| entry.registration.id == id);
    }
}

impl Services {
    pub fn new(state: ServicesState) -> Self {
        Self { inner: Mutex::new(Inner { state, ..Inner::default() }), turn: Default::default() }
    }

    pub fn state(&self) -> ServicesState {
        self.inner.lock().state.clone()
    }

    pub fn is_closing(&self) -> bool {
        self.inner.lock().state.is_closing
    }

    pub fn is_stopping(&self) -> bool {
        let inner = self.inner.lock();
        inner.is_stopping || inner.state.is_closing
    }

    pub fn has_any_from_job(&self) -> bool {
        let state = &self.inner.lock().state;
        !state.withdrawn.is_empty() || state.entries.iter().any(|entry| entry.registration.is_from_job())
    }

    /// With Consul away the process is stopped all the same, and its services go when Consul is back.
    pub async fn wait_for_deregistrations(&self, credential: &Credential) {
        let gone = credential.until(|| self.pending_deregistrations() == 0);
        let _ = tokio::time::timeout(DEREGISTER_TIMEOUT, gone).await;
    }

    pub fn pending_deregistrations(&self) -> usize {
        let is_going = |entry: &&ServiceEntry| {
            matches!(entry.phase, ServicePhase::Unwanted | ServicePhase::Deregistered)
        };
        self.inner.lock().state.entries.iter().filter(is_going).count()
    }

    fn update<T>(&self, credential: &Credential, change: impl FnOnce(&mut Inner) -> T) -> T {
        let result = change(&mut self.inner.lock());
        credential.changed();
        result
    }

    /// Whoever changes these services at Consul holds this meanwhile, so that calls about one never cross.
    pub async fn turn(&self) -> tokio::sync::MutexGuard<'_, ()> {
        self.turn.lock().await
    }

    pub fn find(&self, is_wanted: impl Fn(&Registration) -> bool) -> Option<ServiceEntry> {
        self.inner.lock().state.entries.iter().find(|entry| is_wanted(&entry.registration)).cloned()
    }

    /// Replaces, or with `None` forgets, what is known of a service that somebody else registers.
    pub fn set(&self, credential: &Credential, id: &str, entry: Option<ServiceEntry>) {
        self.update(credential, |inner| {
            inner.denied.remove(id);
            inner.state.entries.retain(|present| present.registration.id != id);
            let Some(mut entry) = entry else { return };
            if inner.state.is_closing && entry.phase == ServicePhase::Wanted {
                entry.phase = ServicePhase::Unwanted;
            }
            inner.state.entries.push(entry);
        });
    }

    /// The task runs, so its services are to be registered.
    pub fn advertise(&self, credential: &Credential) {
        self.update(credential, |inner| {
            inner.is_advertised = true;
            for entry in inner.state.entries.iter_mut().filter(|entry| entry.phase == ServicePhase::Pending) {
                entry.phase = ServicePhase::Wanted;
            }
        });
    }

    /// Deregisters the job's services until the next [`Self::advertise`].
    pub fn withdraw(&self, credential: &Credential) {
        self.update(credential, |inner| {
            inner.is_advertised = false;
            let going = inner.mark_unwanted(Registration::is_from_job);
            inner.state.withdrawn.extend(going);
        });
    }

    /// Deregisters the job's services for good. Those that the task registered itself stay its own affair
    /// for as long as it runs.
    pub fn stop(&self, credential: &Credential) {
        if !self.inner.lock().state.has_endpoint {
            return self.close(credential);
        }
        self.update(credential, |inner| {
            inner.is_stopping = true;
            inner.state.withdrawn.clear();
            inner.state.entries.retain(|entry| entry.phase != ServicePhase::Pending);
            inner.mark_unwanted(Registration::is_from_job);
        });
    }

    /// The Consul agent no longer has this service, as when its data was wiped.
    pub fn register_again(&self, credential: &Credential, id: &str) {
        self.update(credential, |inner| {
            if let Some(entry) = inner.entry(id) {
                entry.registered_with = None;
            }
        });
    }

    /// Deregisters all services, and then detaches from the credential.
    pub fn close(&self, credential: &Credential) {
        if self.is_closing() {
            return;
        }
        self.update(credential, |inner| {
            inner.state.is_closing = true;
            inner.state.withdrawn.clear();
            inner.state.entries.retain(|entry| entry.phase != ServicePhase::Pending);
            inner.mark_unwanted(|_| true);
        });
        credential.hurry();
    }

    /// Ends when it has been closed and no service is left.
    pub async fn run(&self, credential: &Credential, catalog: &impl Catalog) {
        if credential.is_attached(Consumer::Services) {
            // Boxed, so that a token with no services holds no room for this.
            Box::pin(self.keep_in_catalog(credential, catalog)).await;
        }
    }

    async fn keep_in_catalog(&self, credential: &Credential, catalog: &impl Catalog) {
        let mut acknowledged = None;
        loop {
            credential.until_some(|| self.token_or_end(credential)).await;
            let turn = self.turn().await;
            let issued = match self.token_or_end(credential) {
                Some(Some(issued)) => issued,
                Some(None) => break,
                None => continue,
            };
            let (step, retry_at) = self.plan(issued.serial);
            if step == Step::Idle {
                drop(turn);
                if acknowledged != Some(issued.serial) {
                    acknowledged = Some(issued.serial);
                    credential.acknowledge(Consumer::Services, issued.serial, Duration::ZERO);
                }
                self.rest(credential, &issued).await;
            } else if retry_at > credential.clock.now() {
                drop(turn);
                self.wait_to_retry(credential, &issued, retry_at).await;
            } else {
                Box::pin(self.perform(credential, catalog, &issued, step)).await;
            }
        }
        credential.clear(Area::Services);
        credential.detach(Consumer::Services);
    }

    /// The live token, or `Some(None)` when nothing is left to do.
    fn token_or_end(&self, credential: &Credential) -> Option<Option<IssuedToken>> {
        let mut inner = self.inner.lock();
        if inner.state.is_closing {
            let refusals = inner.cleanup_refusals + credential.refused_logins();
            if refusals >= CLEANUP_REFUSALS
                && !inner.state.entries.is_empty()
                && let Some(fault) = credential.worst_fault()
            {
                let ids = inner.state.entries.drain(..).map(|entry| entry.registration.id.clone()).collect();
                credential.emit(TokenEvent::Abandoned { ids, fault });
            }
            if inner.state.entries.is_empty() {
                return Some(None);
            }
        }
        credential.live_token().map(Some)
    }

    fn plan(&self, serial: u32) -> (Step, Moment) {
        let mut inner = self.inner.lock();
        if inner.serial != Some(serial) {
            inner.serial = Some(serial);
            inner.retry = Backoff::default();
            inner.denied.clear();
        }
        (inner.next(serial), inner.retry.due)
    }

    fn has_news(&self, credential: &Credential, issued: &IssuedToken) -> bool {
        let inner = self.inner.lock();
        let is_done = inner.state.is_closing && inner.state.entries.is_empty();
        is_done || credential.live_token().is_none_or(|live| live.serial != issued.serial)
    }

    /// Reports the denied services, and waits for work or for the time to try those again.
    async fn rest(&self, credential: &Credential, issued: &IssuedToken) {
        let has_work =
            || self.has_news(credential, issued) || self.inner.lock().next(issued.serial) != Step::Idle;
        let denials: Vec<_> = self.inner.lock().denied.values().map(Fault::to_string).collect();
        if denials.is_empty() {
            self.inner.lock().denial_retry = Backoff::default();
            credential.clear(Area::Services);
            return credential.until(has_work).await;
        }
        let mut retry = self.inner.lock().denial_retry;
        let failures = credential.back_off(&mut retry, LONGEST_BACKOFF);
        self.inner.lock().denial_retry = retry;
        credential.raise(Area::Services, Cause::Denied.because(denials.join("; ")), failures);
        tokio::select! {
            biased;
            () = credential.until(has_work) => {}
            () = credential.until_due(retry.due) => self.inner.lock().denied.clear(),
        }
    }

    async fn wait_to_retry(&self, credential: &Credential, issued: &IssuedToken, due: Moment) {
        let is_hurried = || self.has_news(credential, issued) || self.inner.lock().retry.due != due;
        tokio::select! {
            biased;
            () = credential.until(is_hurried) => {}
            () = credential.until_due(due) => self.inner.lock().retry.due = Moment::ZERO,
        }
    }

    async fn perform(
        &self,
        credential: &Credential,
        catalog: &impl Catalog,
        issued: &IssuedToken,
        step: Step,
    ) {
        let outcome = match step {
            Step::Register(service) => self.register(credential, catalog, issued, &service).await,
            Step::Deregister { service, register_first } => {
                self.deregister(credential, catalog, issued, &service, register_first).await
            }
            Step::Verify => self.verify(credential, catalog, issued).await,
            Step::Restore => return self.update(credential, Inner::restore),
            Step::Idle => Ok(()),
        };
        let Err(fault) = outcome else { return };
        let mut retry = self.inner.lock().retry;
        let failures = credential.back_off(&mut retry, LONGEST_BACKOFF);
        self.update(credential, |inner| {
            inner.retry = retry;
            if inner.state.is_closing && !fault.is_transient() {
                inner.cleanup_refusals += 1;
            }
        });
        credential.raise(Area::Services, fault, failures);
    }

    async fn register(
        &self,
        credential: &Credential,
        catalog: &impl Catalog,
        issued: &IssuedToken,
        service: &Registration,
    ) -> Result<(), Fault> {
        // Once Consul has a service, a crash must not make us forget it.
        credential.save().await;
        let outcome = catalog.register(&issued.token, service).await;
        self.update(credential, |inner| match outcome {
            Ok(()) => {
                if let Some(entry) = inner.entry(&service.id) {
                    entry.registered_with = Some(issued.serial);
                }
                Ok(())
            }
            Err(fault) if fault.is_transient() => {
                inner.move_to_back(&service.id);
                Err(fault)
            }
            Err(fault) => {
                inner.denied.insert(service.id.clone(), fault);
                Ok(())
            }
        })
    }

    async fn deregister(
        &self,
        credential: &Credential,
        catalog: &impl Catalog,
        issued: &IssuedToken,
        service: &Registration,
        register_first: bool,
    ) -> Result<(), Fault> {
        let token = &issued.token;
        if register_first {
            if !catalog.is_alive(token).await? {
                credential.mark_dead(token);
                return Ok(());
            }
            // A service that is denied was never registered with this token, and may still be removable.
            if let Err(fault) = catalog.register(token, service).await
                && fault.is_transient()
            {
                self.inner.lock().move_to_back(&service.id);
                return Err(fault);
            }
        }
        let outcome = catalog.deregister(token, service).await;
        self.update(credential, |inner| {
            let Some(entry) = inner.entry(&service.id) else { return };
            if outcome.is_ok() {
                entry.phase = ServicePhase::Deregistered;
                entry.registered_with = Some(issued.serial);
            } else {
                // The agent may have dropped it and not told the catalog. Only a new round does.
                entry.registered_with = None;
                inner.move_to_back(&service.id);
            }
        });
        outcome
    }

    async fn verify(
        &self,
        credential: &Credential,
        catalog: &impl Catalog,
        issued: &IssuedToken,
    ) -> Result<(), Fault> {
        let is_alive = catalog.is_alive(&issued.token).await;
        self.update(credential, |inner| {
            let entries = &mut inner.state.entries;
            if is_alive == Ok(true) {
                entries.retain(|entry| entry.phase != ServicePhase::Deregistered);
                inner.retry = Backoff::default();
                return;
            }
            // With the token dead or the servers away, the catalog has not heard of the deregistrations.
            for entry in entries.iter_mut().filter(|entry| entry.phase == ServicePhase::Deregistered) {
                entry.registered_with = None;
            }
        });
        if !is_alive? {
            credential.mark_dead(&issued.token);
        }
        Ok(())
    }
}
