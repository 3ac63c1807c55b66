//! Where a credential's tokens come from.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::warn;

use crate::background::Background;
use crate::consul::{Consul, Health, LoggedIn, Login, LoginError, Urgency};
use crate::fault::Fault;
use crate::metrics::Counters;
use crate::secret::Secret;
use crate::state::{Home, Owner, Scope, Token};

/// Consul, as one identity sees it.
pub trait Issuer {
    async fn login(&self, urgency: Urgency) -> Result<Token, Fault>;
    /// Whether the token works here yet.
    async fn confirm(&self, token: &Token) -> Result<bool, Fault>;
    async fn logout(&self, token: &Token) -> Result<(), Fault>;
    /// Ends only when Consul has confirmed that the token is gone.
    async fn until_dead(&self, token: &Token);
    fn health(&self, home: Home) -> watch::Receiver<Health>;
}

/// Gives the JWT as it is now. It may read a file.
pub type JwtSource = Arc<dyn Fn() -> Result<Secret, Fault> + Send + Sync>;

#[derive(Clone)]
pub struct ConsulIssuer {
    pub consul: Arc<Consul>,
    pub counters: Arc<Counters>,
    pub background: Background,
    pub owner: Arc<Owner>,
    /// The task's choice, if it made one.
    pub auth_method: Option<String>,
    pub scope: Scope,
    pub jwt: JwtSource,
}

/// A token from a login whose credential may have stopped waiting, because the daemon is being replaced.
/// The successor will never know of it, so it is logged out unless it is claimed.
pub struct Unclaimed {
    logged_in: Option<LoggedIn>,
    consul: Arc<Consul>,
    background: Background,
    _keeps_the_daemon_alive: TaskTrackerToken,
}

impl Unclaimed {
    /// With Consul's reply.
    pub fn claim(mut self) -> (Token, Secret) {
        let LoggedIn { token, reply } = self.logged_in.take().expect("only this and the drop take it");
        (token, reply)
    }
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some(LoggedIn { token, .. }) = self.logged_in.take() else { return };
        let consul = self.consul.clone();
        self.background.linger(async move {
            if let Err(fault) = consul.logout(&token).await {
                warn!(accessor = token.accessor, "a token that was never used stays in Consul: {fault}");
            }
        });
    }
}

impl ConsulIssuer {
    /// The login goes on if the caller stops waiting, so that its token can be logged out.
    pub async fn log_in_with(
        &self,
        jwt: Secret,
        urgency: Urgency,
        nomads_meta: BTreeMap<String, String>,
    ) -> Result<Unclaimed, LoginError> {
        let Self { consul, counters, background, owner, auth_method, scope, .. } = self.clone();
        let login = self.background.linger(async move {
            let login = Login {
                jwt: &jwt,
                auth_method: auth_method.as_deref(),
                scope,
                owner: &owner,
                urgency,
                nomads_meta,
            };
            let outcome = consul.login(login).await;
            counters.login(outcome.as_ref().err().map(|error| error.fault.cause));
            Ok(Unclaimed {
                logged_in: Some(outcome?),
                _keeps_the_daemon_alive: background.linger_guard(),
                consul,
                background,
            })
        });
        login.await.expect("a panic aborts the process")
    }
}

impl Issuer for ConsulIssuer {
    async fn login(&self, urgency: Urgency) -> Result<Token, Fault> {
        let read_jwt = self.jwt.clone();
        let jwt = self.background.blocking(move || read_jwt()).await;
        let jwt = jwt.inspect_err(|fault| self.counters.login(Some(fault.cause)))?;
        let unclaimed = self.log_in_with(jwt, urgency, BTreeMap::new()).await.map_err(|error| error.fault)?;
        Ok(unclaimed.claim().0)
    }

    async fn confirm(&self, token: &Token) -> Result<bool, Fault> {
        self.consul.confirm(token).await
    }

    async fn logout(&self, token: &Token) -> Result<(), Fault> {
        self.consul.logout(token).await
    }

    async fn until_dead(&self, token: &Token) {
        match self.consul.home(token.home) {
            Ok(home) => home.until_dead(token).await,
            // Without the `primary` option nobody can say that this token is dead.
            Err(_) => std::future::pending().await,
        }
    }

    fn health(&self, home: Home) -> watch::Receiver<Health> {
        self.consul.home(home).unwrap_or(self.consul.local()).health()
    }
}
