//! All the logins that the relay keeps, by record and by alias; and Nomad's login and logout.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use hyper::StatusCode;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::warn;

use super::kept_login::{KeptLogin, today};
use super::login_request::NomadLogin;
use crate::background::Background;
use crate::consul::{Consul, LoginError, Urgency};
use crate::credential::{
    Area, ConsulIssuer, JwtSource, Kept, LONG_TTL_ADVICE, RecordFile, Registry, SHORT_JWT_LIFE, Store,
};
use crate::fault::Cause;
use crate::metrics::Counters;
use crate::proxy::forward::Stopped;
use crate::proxy::message::{Response, json, text};
use crate::proxy::registrations::Registrant;
use crate::secret::Secret;
use crate::state::{Alias, Consumer, LoginRecord, LoginSpec, LoginState, ServicesState, TokenState};
use crate::time::Moment;

const MOST_LOGINS_PER_ALLOCATION: usize = 256;
const LOGOUT_TIMEOUT: Duration = Duration::from_secs(10);
/// A Consul agent accepts a deleted token from its cache for 30 s, so we refuse its alias for longer.
const REFUSE_ENDED_ALIAS_FOR: Duration = Duration::from_secs(60);

/// An alias, and the login that it stands for.
type KnownAlias = (Arc<KeptLogin>, Arc<Alias>);

pub struct Logins {
    consul: Arc<Consul>,
    counters: Arc<Counters>,
    background: Background,
    /// Where the records are.
    dir: PathBuf,
    boot: String,
    logout_delay: Duration,
    all: Registry<KeptLogin>,
    by_alias: Mutex<HashMap<String, KnownAlias>>,
    has_advised_on_ttl: AtomicBool,
}

impl Logins {
    pub fn new(
        consul: Arc<Consul>,
        counters: Arc<Counters>,
        background: Background,
        dir: PathBuf,
        boot: String,
        logout_delay: Duration,
    ) -> Arc<Self> {
        let (all, by_alias, has_advised_on_ttl) = Default::default();
        Arc::new(Self {
            consul,
            counters,
            background,
            dir,
            boot,
            logout_delay,
            all,
            by_alias,
            has_advised_on_ttl,
        })
    }

    /// Takes up the records of an earlier daemon. Allocations outlive a reboot, and so do their logins.
    pub fn resume(self: &Arc<Self>, records: BTreeMap<String, LoginRecord>, is_relay_on: bool) {
        for (name, saved) in records {
            let mut record = LoginRecord { boot: self.boot.clone(), ..saved.clone() };
            if saved.boot != self.boot {
                record.tokens.after_reboot();
            }
            // We no longer see what Nomad does, so we must neither bring back its services nor end its tokens.
            if !is_relay_on && !record.services.is_closing {
                record.services.entries.clear();
                record.state.used_on = 0;
            }
            self.keep(name, record, Some(saved));
        }
    }

    fn keep(
        self: &Arc<Self>,
        name: String,
        record: LoginRecord,
        saved: Option<LoginRecord>,
    ) -> Arc<KeptLogin> {
        let file = RecordFile::new(self.dir.clone(), name.clone(), saved, self.background.clone());
        let login = Arc::new(KeptLogin::new(record, file, self.logout_delay));
        login.aliases().into_iter().for_each(|alias| self.index(&login, alias));
        let (logins, running) = (self.clone(), login.clone());
        self.all.keep(&self.background, name, login.clone(), async move {
            running.run(logins.issuer(&running.spec, running.jwt_source())).await;
            logins.background.clone().spawn(async move {
                tokio::time::sleep(REFUSE_ENDED_ALIAS_FOR).await;
                for alias in running.aliases() {
                    logins.by_alias.lock().remove(alias.secret.expose());
                }
            });
        });
        login
    }

    fn index(&self, login: &Arc<KeptLogin>, alias: Arc<Alias>) {
        self.by_alias.lock().insert(alias.secret.expose().to_owned(), (login.clone(), alias));
    }

    fn issuer(&self, spec: &LoginSpec, jwt: JwtSource) -> ConsulIssuer {
        ConsulIssuer {
            consul: self.consul.clone(),
            counters: self.counters.clone(),
            background: self.background.clone(),
            owner: spec.owner.clone(),
            auth_method: Some(spec.auth_method.clone()),
            scope: spec.scope.clone(),
            jwt,
        }
    }

    pub(super) fn find_alias(&self, secret: &str) -> Option<KnownAlias> {
        self.by_alias.lock().get(secret).cloned()
    }

    fn find_open(&self, spec: &LoginSpec) -> Option<Arc<KeptLogin>> {
        self.all.find(|kept| {
            let is_same = kept.spec.owner.alloc_id == spec.owner.alloc_id
                && kept.spec.subject == spec.subject
                && kept.spec.auth_method == spec.auth_method
                && kept.spec.scope == spec.scope;
            is_same && kept.is_open()
        })
    }

    pub(super) fn registrants(&self) -> Vec<Arc<dyn Registrant>> {
        self.all.all().into_iter().map(|login| login as Arc<dyn Registrant>).collect()
    }

    // ---- Nomad's login and logout

    pub(super) async fn log_in(self: &Arc<Self>, request: NomadLogin) -> Result<Response, Stopped> {
        let NomadLogin { spec, jwt, jwt_expires_at, meta } = request;
        if self.is_past_limit(&spec) {
            return Ok(too_many_logins());
        }
        let source_jwt = jwt.clone();
        let issuer = self.issuer(&spec, Arc::new(move || Ok(source_jwt.clone())));
        let _in_flight = self.background.brief_work();
        let sent_at = Moment::now();
        let outcome = tokio::select! {
            biased;
            () = self.background.stopped() => return Err(Stopped),
            outcome = issuer.log_in_with(jwt.clone(), Urgency::First, meta) => outcome,
        };
        let unclaimed = match outcome {
            Ok(unclaimed) => unclaimed,
            Err(error) => return Ok(self.replay(&spec, &jwt, &error).unwrap_or_else(|| refusal(error))),
        };

        // A token that is not claimed here is logged out.
        let login = match self.find_open(&spec) {
            Some(login) if login.has_room_for_alias() => login,
            Some(login) => {
                return Ok(json(
                    login.aliases().pop().map(|last| last.reply.expose().to_owned()).unwrap_or_default(),
                ));
            }
            None if self.is_past_limit(&spec) => return Ok(too_many_logins()),
            None => self.open(spec),
        };
        let (token, reply) = unclaimed.claim();
        let (secret, accessor) = (token.secret.clone(), token.accessor.clone());
        let alias = Arc::new(Alias { secret, accessor, jwt, jwt_expires_at, reply: reply.clone() });
        login.add_alias(alias.clone(), token, sent_at);
        self.index(&login, alias);
        self.advise_on_ttl(&login.spec, jwt_expires_at);
        // A daemon that stops saves every record before its successor serves a request.
        tokio::select! {
            () = login.credential.save() => {}
            () = self.background.stopped() => {}
        }
        Ok(json(reply.expose().to_owned()))
    }

    fn open(self: &Arc<Self>, spec: LoginSpec) -> Arc<KeptLogin> {
        let name = format!("{:016x}.json", fastrand::u64(..));
        let record = LoginRecord {
            boot: self.boot.clone(),
            spec: Arc::new(spec),
            state: LoginState { aliases: Vec::new(), fetched_serial: None, used_on: today() },
            tokens: TokenState {
                consumers: [Consumer::Aliases, Consumer::Services].into(),
                ..TokenState::default()
            },
            services: ServicesState::default(),
        };
        self.keep(name, record, None)
    }

    fn is_past_limit(&self, spec: &LoginSpec) -> bool {
        let count = self.all.count(|kept| kept.spec.owner.alloc_id == spec.owner.alloc_id);
        count >= MOST_LOGINS_PER_ALLOCATION && self.find_open(spec).is_none()
    }

    /// Nomad never repeats a login, and one that fails at the agent's start kills running tasks. So while
    /// Consul cannot answer, a login with a JWT that it has accepted before gets the reply of that time.
    fn replay(&self, spec: &LoginSpec, jwt: &Secret, error: &LoginError) -> Option<Response> {
        if !matches!(error.fault.cause, Cause::Unreachable | Cause::RateLimited | Cause::Jwks) {
            return None;
        }
        let login = self.find_open(spec)?;
        let alias = login.aliases().into_iter().rfind(|alias| alias.jwt == *jwt)?;
        login.note_replay();
        Some(json(alias.reply.expose().to_owned()))
    }

    fn advise_on_ttl(&self, spec: &LoginSpec, jwt_expires_at: i64) {
        let seconds_left = jwt_expires_at - Timestamp::now().as_second();
        if seconds_left < SHORT_JWT_LIFE.as_secs() as i64 && !self.has_advised_on_ttl.swap(true, Relaxed) {
            let (job, task) = (&spec.owner.job, &spec.owner.task);
            warn!(
                job,
                task,
                "the relay can replace this token only for {seconds_left} s, until its JWT expires. {LONG_TTL_ADVICE}"
            );
        }
    }

    pub(super) async fn log_out(&self, login: &KeptLogin) -> Response {
        let _in_flight = self.background.brief_work();
        login.close();
        let credential = &login.credential;
        let is_done = || credential.state(|tokens| tokens.is_closed() && tokens.retiring.is_empty());
        let _ = timeout(LOGOUT_TIMEOUT, credential.until(is_done)).await;
        if is_done() {
            return json("true");
        }
        text(
            StatusCode::SERVICE_UNAVAILABLE,
            "keeper: the logout is not finished yet, and keeper goes on with it",
        )
    }

    // ---- What the daemon and its operator ask

    /// For allocations that ended without a logout. Returns how many logins it has closed.
    pub fn close_allocations(&self, alloc_ids: &[String]) -> usize {
        let mut logins = self.all.all();
        logins.retain(|login| login.is_open() && alloc_ids.contains(&login.spec.owner.alloc_id));
        logins.iter().for_each(|login| login.close());
        logins.len()
    }

    pub fn kept_tokens(&self) -> Vec<Arc<dyn Kept>> {
        self.all.all().into_iter().map(|login| login as Arc<dyn Kept>).collect()
    }

    pub fn is_empty(&self) -> bool {
        self.all.count(|_| true) == 0
    }

    pub fn unstored_records(&self) -> usize {
        self.all.count(|login| login.credential.fault(Area::Store).is_some())
    }

    pub fn store_again(&self) {
        self.all.all().iter().for_each(|login| login.store_again());
    }

    pub async fn save_all(&self) {
        let logins = self.all.all();
        for saved in futures_util::future::join_all(logins.iter().map(|login| login.save())).await {
            saved.unwrap_or_else(|error| warn!("a token may leak: {error:#}"));
        }
    }
}

/// Consul's own words, except where only we know the fix.
fn refusal(LoginError { fault, refusal }: LoginError) -> Response {
    match refusal {
        Some(refusal) if fault.cause == Cause::Replication => {
            text(refusal.status, format!("{}: {fault}", refusal.text))
        }
        Some(refusal) => text(refusal.status, refusal.text),
        None => text(StatusCode::BAD_GATEWAY, format!("keeper: {fault}")),
    }
}

fn too_many_logins() -> Response {
    text(
        StatusCode::TOO_MANY_REQUESTS,
        format!("keeper holds at most {MOST_LOGINS_PER_ALLOCATION} logins for an allocation"),
    )
}
