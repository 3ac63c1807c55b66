//! One identity that Nomad logged in for: its credential, its aliases and its services.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::{info, warn};

use crate::credential::{
    Condition, ConsulIssuer, Credential, JwtSource, Kept, LONG_TTL_ADVICE, RecordFile, Store, TokenEvent,
    TokenStatus, keep_saved, manage,
};
use crate::delivery::Services;
use crate::fault::Cause;
use crate::proxy::registrations::Registrant;
use crate::state::{Alias, Consumer, LoginRecord, LoginSpec, LoginState, Owner, Token};
use crate::time::{Clock, Moment};

/// Older agents log in again at each of their starts.
const MOST_ALIASES: usize = 32;
const DAY: i64 = 24 * 3600;
/// Only Nomad's logout tells us that an allocation has ended, and a lost one never logs out.
const DORMANT_AFTER_DAYS: i64 = 7;
const DORMANCY_CHECK_INTERVAL: Duration = Duration::from_secs(3600);
/// What Consul allows between its clock and a JWT's.
const CLOCK_LEEWAY_SECONDS: i64 = 60;
/// Nomad reads its token back for 10 s after a login.
const READ_BACK_WITHIN: Duration = Duration::from_secs(60);

pub struct KeptLogin {
    pub spec: Arc<LoginSpec>,
    pub credential: Credential,
    pub services: Services,
    state: Arc<Mutex<LoginState>>,
    /// When a login last got a stored reply, because Consul was away.
    replayed_at: Mutex<Option<Moment>>,
    logout_delay: Duration,
    boot: String,
    file: RecordFile<LoginRecord>,
}

pub fn today() -> i64 {
    Timestamp::now().as_second() / DAY
}

impl KeptLogin {
    pub fn new(record: LoginRecord, file: RecordFile<LoginRecord>, logout_delay: Duration) -> Self {
        let LoginRecord { boot, spec, state, tokens, services } = record;
        let owner = spec.owner.clone();
        let listener = move |event: TokenEvent| {
            let (alloc_id, message) = (&owner.alloc_id, event.message(&format!("{:?}", owner.task)));
            match event {
                TokenEvent::Replaced { .. } | TokenEvent::Recovered => {
                    info!(alloc_id, task = owner.task, "{message}")
                }
                TokenEvent::Degraded(_) | TokenEvent::Abandoned { .. } => {
                    warn!(alloc_id, task = owner.task, "{message}")
                }
            }
        };
        let credential = Credential::new(tokens, Clock::BOOT, fastrand::u64(..), listener);
        credential.report_problems(true);
        Self {
            spec,
            credential,
            services: Services::new(services),
            state: Arc::new(Mutex::new(state)),
            replayed_at: Mutex::default(),
            logout_delay,
            boot,
            file,
        }
    }

    /// Ends when Nomad has logged out, the services are gone and the last token is logged out.
    pub async fn run(&self, issuer: ConsulIssuer) {
        let credential = &self.credential;
        tokio::select! {
            biased;
            never = self.fall_dormant_when_unused() => match never {},
            _ = async { tokio::join!(manage(credential, &issuer), self.services.run(credential, &*issuer.consul)) } => {}
            never = self.follow_tokens(&issuer) => match never {},
            never = keep_saved(credential, self) => match never {},
        }
        self.file.remove().await;
    }

    pub fn is_open(&self) -> bool {
        self.credential.is_attached(Consumer::Aliases)
    }

    /// Deregisters what remains, and ends all tokens and aliases.
    pub fn close(&self) {
        self.credential.set_dormant(false);
        self.services.close(&self.credential);
        self.credential.detach(Consumer::Aliases);
    }

    pub fn store_again(&self) {
        self.file.forget_content();
        self.credential.changed();
    }

    // ---- Aliases

    pub fn aliases(&self) -> Vec<Arc<Alias>> {
        self.state.lock().aliases.clone()
    }

    pub fn has_room_for_alias(&self) -> bool {
        self.state.lock().aliases.len() < MOST_ALIASES
    }

    /// Containers may use the alias directly, so its token stays valid until Nomad's logout.
    pub fn add_alias(&self, alias: Arc<Alias>, token: Token, sent_at: Moment) {
        self.state.lock().aliases.push(alias);
        self.note_use();
        self.credential.pin(token, sent_at);
    }

    pub fn note_replay(&self) {
        *self.replayed_at.lock() = Some(Moment::now());
    }

    pub fn was_just_replayed(&self) -> bool {
        self.replayed_at.lock().is_some_and(|at| Moment::now().since(at) < READ_BACK_WITHIN)
    }

    /// Of all the JWTs that Nomad has shown, the one that lasts longest.
    pub fn jwt_source(&self) -> JwtSource {
        let state = self.state.clone();
        Arc::new(move || {
            match longest_lasting(&state.lock()) {
            Some(alias) if !has_expired(alias) => Ok(alias.jwt.clone()),
            _ => Err(Cause::Identity.because(format!(
                "the JWT that Nomad logged in with has expired, so its token cannot be replaced. {LONG_TTL_ADVICE}"
            ))),
        }
        })
    }

    // ---- The key `_keeper/token`

    /// Nomad has fetched the token with this serial, so earlier ones go after `logout_delay`.
    pub fn note_fetch(&self, serial: u32) {
        let is_news = self.state.lock().fetched_serial.replace(serial) != Some(serial);
        if is_news {
            self.credential.acknowledge(Consumer::Aliases, serial, self.logout_delay);
        }
    }

    async fn follow_tokens(&self, issuer: &ConsulIssuer) -> Infallible {
        let credential = &self.credential;
        let serial = || credential.state(|tokens| tokens.current.as_ref().map(|issued| issued.serial));
        let mut seen = credential.until_some(serial).await;
        loop {
            // Without the key nobody holds a later token than the first, but requests in flight may.
            if self.state.lock().fetched_serial.is_none() {
                credential.acknowledge(Consumer::Aliases, seen, self.logout_delay);
            }
            seen = credential.until_some(|| serial().filter(|serial| *serial > seen)).await;
            if let Some((_, reason)) = credential.state(|tokens| tokens.last_change) {
                issuer.counters.rotation(reason);
                credential.emit(TokenEvent::Replaced { reason, notice: None });
            }
        }
    }

    // ---- Dormancy

    pub fn note_use(&self) {
        let today = today();
        let is_news = std::mem::replace(&mut self.state.lock().used_on, today) != today;
        if is_news {
            self.credential.set_dormant(false);
        }
    }

    async fn fall_dormant_when_unused(&self) -> Infallible {
        loop {
            let is_unused = today() - self.state.lock().used_on > DORMANT_AFTER_DAYS;
            if is_unused && self.is_open() && self.services.state().entries.is_empty() {
                self.credential.set_dormant(true);
                // With a dead token and an expired JWT, no demand could be met any more.
                if self.credential.live_token().is_none()
                    && longest_lasting(&self.state.lock()).is_none_or(has_expired)
                {
                    self.close();
                }
            }
            tokio::time::sleep(DORMANCY_CHECK_INTERVAL).await;
        }
    }
}

fn longest_lasting(state: &LoginState) -> Option<&Alias> {
    state.aliases.iter().map(|alias| &**alias).max_by_key(|alias| alias.jwt_expires_at)
}

fn has_expired(alias: &Alias) -> bool {
    Timestamp::now().as_second() > alias.jwt_expires_at + CLOCK_LEEWAY_SECONDS
}

impl Store for KeptLogin {
    async fn save(&self) -> Result<()> {
        let record = LoginRecord {
            boot: self.boot.clone(),
            spec: self.spec.clone(),
            state: self.state.lock().clone(),
            tokens: self.credential.state(Clone::clone),
            services: self.services.state(),
        };
        self.file.save(record).await
    }
}

impl Registrant for KeptLogin {
    fn owner(&self) -> &Owner {
        &self.spec.owner
    }

    fn credential(&self) -> &Credential {
        &self.credential
    }

    fn services(&self) -> &Services {
        &self.services
    }
}

impl Kept for KeptLogin {
    fn credential(&self) -> &Credential {
        &self.credential
    }

    fn status(&self) -> TokenStatus {
        let mut status = self.credential.status(Owner::clone(&self.spec.owner));
        status.state = match status.state {
            _ if !self.is_open() => Condition::Cleanup,
            _ if self.credential.is_dormant() => Condition::Dormant,
            Condition::Ok if self.is_notice_pending() => Condition::Replacing,
            state => state,
        };
        status.relayed = true;
        status.pending_deregistrations = self.services.pending_deregistrations();
        let expires_at = longest_lasting(&self.state.lock()).map_or(0, |alias| alias.jwt_expires_at);
        status.jwt_expires_in_seconds =
            Some((expires_at - Timestamp::now().as_second()).try_into().unwrap_or(0));
        status
    }

    fn is_delivered(&self) -> bool {
        self.credential.live_token().is_some()
    }

    fn is_notice_pending(&self) -> bool {
        let fetched_serial = self.state.lock().fetched_serial;
        fetched_serial.zip(self.credential.live_token()).is_some_and(|(fetched, live)| fetched < live.serial)
    }

    fn wake(&self) {
        self.note_use();
    }
}
