//! One task's credential together with its consumers.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::files::{FileWriter, Files};
use super::notice::{Notice, Notifier};
use super::services::{Catalog, Services};
use crate::credential::{Area, Credential, Issuer, TokenEvent, manage};
use crate::state::{
    Consumer, DeliveryState, IssuedToken, NoticeState, Registration, ServiceEntry, ServicePhase,
    ServicesState, TokenState,
};
use crate::time::Clock;

pub struct Delivery {
    pub credential: Credential,
    pub files: Files,
    pub notice: Notice,
    pub services: Services,
}

impl DeliveryState {
    /// For a task that has yet to log in.
    pub fn new(services: Vec<Registration>, has_endpoint: bool) -> Self {
        let mut consumers = BTreeSet::from([Consumer::Files, Consumer::Notice]);
        if !services.is_empty() || has_endpoint {
            consumers.insert(Consumer::Services);
        }
        let entry = |registration| ServiceEntry {
            registration: Arc::new(registration),
            phase: ServicePhase::Pending,
            registered_with: None,
        };
        Self {
            tokens: TokenState { consumers, ..TokenState::default() },
            notice: NoticeState::default(),
            services: ServicesState {
                entries: services.into_iter().map(entry).collect(),
                has_endpoint,
                ..ServicesState::default()
            },
        }
    }
}

impl Delivery {
    pub fn new(
        state: DeliveryState,
        splay: Duration,
        logout_delay: Duration,
        clock: Clock,
        seed: u64,
        listener: impl Fn(TokenEvent) + Send + Sync + 'static,
    ) -> Self {
        Self {
            credential: Credential::new(state.tokens, clock, seed, listener),
            files: Files::default(),
            notice: Notice::new(state.notice, splay, logout_delay),
            services: Services::new(state.services),
        }
    }

    pub fn state(&self) -> DeliveryState {
        DeliveryState {
            tokens: self.credential.state(TokenState::clone),
            notice: self.notice.state(),
            services: self.services.state(),
        }
    }

    /// The live token, once every file holds it.
    pub fn delivered(&self) -> Option<IssuedToken> {
        self.files.delivered(&self.credential)
    }

    /// From now on the task hears of new tokens and of problems, and its services are registered.
    pub fn task_started(&self) {
        if !self.is_stopping() {
            self.notice.set_task_running(&self.credential, true);
            self.services.advertise(&self.credential);
            self.credential.report_problems(true);
        }
    }

    /// The job's services go. The process keeps a token in its files for as long as it takes to stop.
    pub fn task_stopping(&self) {
        self.credential.report_problems(false);
        self.notice.set_task_running(&self.credential, false);
        self.services.stop(&self.credential);
    }

    pub fn task_ended(&self) {
        self.task_stopping();
        self.services.close(&self.credential);
        self.credential.detach(Consumer::Files);
        self.credential.detach(Consumer::Notice);
    }

    pub fn is_stopping(&self) -> bool {
        self.services.is_stopping()
    }

    pub fn has_task_ended(&self) -> bool {
        !self.credential.is_attached(Consumer::Files)
    }

    /// Ends when the task has, its services are deregistered and its last token is logged out.
    pub async fn run(
        &self,
        issuer: &impl Issuer,
        writer: &impl FileWriter,
        notifier: &impl Notifier,
        catalog: &impl Catalog,
    ) {
        let credential = &self.credential;
        let while_the_task_lives = async {
            tokio::select! {
                biased;
                () = credential.until(|| self.has_task_ended()) => {}
                never = self.files.run(credential, writer) => match never {},
                never = self.notice.run(credential, &self.files, notifier) => match never {},
            }
            credential.clear(Area::Files);
            credential.clear(Area::Notice);
        };
        tokio::join!(biased; manage(credential, issuer), self.services.run(credential, catalog), while_the_task_lives);
    }
}
