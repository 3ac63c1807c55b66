//! Where a credential's tokens come from.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::task_tracker::TaskTrackerToken;
use tracing::warn;

use crate::background::Background;
use crate::consul::{Consul, Health, Login, Urgency};
use crate::fault::Fault;
use crate::metrics::Counters;
use crate::secret::Secret;
use crate::state::{Home, Owner, Token};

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
    pub owner: Owner,
    /// The task's choice, if it made one.
    pub auth_method: Option<String>,
    pub jwt: JwtSource,
}

/// A token from a login whose credential may have stopped waiting, because the daemon is being replaced.
/// The successor will never know of it, so it is logged out unless it is taken.
struct Unclaimed {
    token: Option<Token>,
    consul: Arc<Consul>,
    background: Background,
    _keeps_the_daemon_alive: TaskTrackerToken,
}

impl Drop for Unclaimed {
    fn drop(&mut self) {
        let Some(token) = self.token.take() else { return };
        let consul = self.consul.clone();
        self.background.linger(async move {
            if let Err(fault) = consul.logout(&token).await {
                warn!(accessor = token.accessor, "a token that was never used stays in Consul: {fault}");
            }
        });
    }
}

impl ConsulIssuer {
    async fn log_in_with(self, jwt: Secret, urgency: Urgency) -> Result<Unclaimed, Fault> {
        let login =
            Login { jwt: &jwt, auth_method: self.auth_method.as_deref(), owner: &self.owner, urgency };
        let token = self.consul.login(login).await?;
        Ok(Unclaimed {
            token: Some(token),
            _keeps_the_daemon_alive: self.background.linger_guard(),
            consul: self.consul,
            background: self.background,
        })
    }

    async fn try_login(&self, urgency: Urgency) -> Result<Token, Fault> {
        let read_jwt = self.jwt.clone();
        let jwt = self.background.blocking(move || read_jwt()).await?;
        let login = self.background.linger(self.clone().log_in_with(jwt, urgency));
        let mut unclaimed = login.await.expect("a panic aborts the process")?;
        Ok(unclaimed.token.take().expect("it is taken only here"))
    }
}

impl Issuer for ConsulIssuer {
    async fn login(&self, urgency: Urgency) -> Result<Token, Fault> {
        let outcome = self.try_login(urgency).await;
        self.counters.login(outcome.as_ref().err().map(|fault| fault.cause));
        outcome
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
