//! The local datacenter, and the primary if one is configured.

use super::agent::{Agent, Consistency};
use super::login::{LoggedIn, Login, LoginError};
use super::refusal;
use super::settings::Settings;
use super::watch::Watcher;
use crate::fault::{Cause, Fault};
use crate::state::{Home, Token};

pub struct Consul {
    local: Watcher,
    primary: Option<Watcher>,
    auth_method: String,
    primary_auth_method: Option<String>,
}

impl Consul {
    pub fn new(settings: Settings) -> Self {
        let Settings { local, primary, auth_method, primary_auth_method, basic_auth, scope, .. } = settings;
        let watcher =
            |home, address| Watcher::new(Agent::new(address, home, basic_auth.clone(), scope.clone()));
        Self {
            local: watcher(Home::Local, local),
            primary: primary.map(|address| watcher(Home::Primary, address)),
            auth_method,
            primary_auth_method,
        }
    }

    pub fn local(&self) -> &Watcher {
        &self.local
    }

    pub fn watchers(&self) -> impl Iterator<Item = &Watcher> {
        [&self.local].into_iter().chain(&self.primary)
    }

    pub fn home(&self, home: Home) -> Result<&Watcher, Fault> {
        match home {
            Home::Local => Ok(&self.local),
            Home::Primary => self.primary.as_ref().ok_or_else(|| {
                Cause::Replication
                    .because("this token came from the primary datacenter; put the `primary` option back")
            }),
        }
    }

    pub fn auth_method(&self) -> &str {
        &self.auth_method
    }

    /// Logs in here or, if this datacenter cannot do logins, at the primary.
    pub async fn login(&self, login: Login<'_>) -> Result<LoggedIn, LoginError> {
        let method = login.auth_method.unwrap_or(&self.auth_method);
        let local = &self.local().agent;
        match (local.login(method, &login).await, &self.primary) {
            (Err(error), Some(primary)) if error.fault.cause == Cause::Replication => {
                primary.agent.login(self.primary_auth_method.as_deref().unwrap_or(method), &login).await
            }
            (Err(error), None) if error.fault.cause == Cause::Replication => {
                let primary = local.replication().await.ok().map(|status| status.source_datacenter);
                Err(LoginError { fault: refusal::no_replication(primary.as_deref()), ..error })
            }
            (result, _) => result,
        }
    }

    /// Whether the token works here yet. Agents resolve tokens with stale reads, so this asks as they do.
    pub async fn confirm(&self, token: &Token) -> Result<bool, Fault> {
        self.local().agent.knows(token, Consistency::Stale).await
    }

    /// The final word on a token.
    pub async fn is_alive(&self, token: &Token) -> Result<bool, Fault> {
        self.home(token.home)?.agent.knows(token, Consistency::Consistent).await
    }

    pub async fn logout(&self, token: &Token) -> Result<(), Fault> {
        self.home(token.home)?.agent.logout(token).await
    }
}
