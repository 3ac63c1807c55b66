//! The loops that carry out a credential's decisions. None of them waits for another, or for a consumer.

use std::convert::Infallible;

use super::handle::Credential;
use super::issuer::Issuer;
use super::machine::{Acquire, Due, Machine};
use super::problems::Area;
use crate::consul::{Health, Urgency};
use crate::state::{Home, Token};

/// Ends when the last consumer has detached and the last token is logged out.
pub async fn manage(credential: &Credential, issuer: &impl Issuer) {
    let finished = async {
        acquire(credential, issuer).await;
        credential.until(|| credential.state(|state| state.retiring.is_empty())).await;
    };
    tokio::select! {
        biased;
        () = finished => {}
        never = log_out(credential, issuer) => match never {},
        never = watch_token(credential, issuer) => match never {},
        never = watch_consul(credential, issuer) => match never {},
    }
}

/// Waits for the machine's next action to be due.
async fn when_due<A>(credential: &Credential, next: fn(&Machine) -> Due<A>) -> A {
    loop {
        let change = credential.next_change();
        let due = match credential.machine(next) {
            Some((due, action)) if due <= credential.clock.now() => return action,
            Some((due, _)) => due,
            None => {
                change.await;
                continue;
            }
        };
        tokio::select! {
            biased;
            () = change => {}
            () = credential.clock.sleep_until(due) => {}
        }
    }
}

/// Ends when the credential is closed, but never in the middle of a login, whose token would leak.
async fn acquire(credential: &Credential, issuer: &impl Issuer) {
    loop {
        let action = tokio::select! {
            biased;
            () = credential.until(|| credential.state(|state| state.is_closed())) => break,
            action = when_due(credential, Machine::next_acquire) => action,
        };
        // Boxed, or every idle credential would be as large as an HTTP call.
        match action {
            Acquire::Login(urgency) => Box::pin(log_in(credential, issuer, urgency)).await,
            Acquire::Confirm(token) => Box::pin(confirm(credential, issuer, &token)).await,
        }
    }
    credential.clear(Area::Login);
}

async fn log_in(credential: &Credential, issuer: &impl Issuer, urgency: Urgency) {
    let sent_at = credential.clock.now();
    match issuer.login(urgency).await {
        Ok(token) => credential.update(|machine, _| machine.logged_in(token, sent_at)),
        Err(fault) => {
            let failures = credential.update(|machine, now| machine.login_failed(&fault, now));
            credential.raise(Area::Login, fault, failures);
        }
    }
}

async fn confirm(credential: &Credential, issuer: &impl Issuer, token: &Token) {
    // A token is on disk before any consumer sees it, so that a crash cannot leak one that is in use.
    let ((), is_known) = tokio::join!(biased; credential.save(), issuer.confirm(token));
    match is_known {
        Ok(true) => {
            credential.update(Machine::confirmed);
            credential.clear(Area::Login);
        }
        Ok(false) => {
            if let Some((fault, failures)) = credential.update(Machine::denied) {
                credential.raise(Area::Login, fault, failures);
            }
        }
        Err(fault) => credential.raise(Area::Login, fault, credential.update(Machine::confirm_failed)),
    }
}

async fn log_out(credential: &Credential, issuer: &impl Issuer) -> Infallible {
    loop {
        let token = when_due(credential, Machine::next_logout).await;
        match Box::pin(issuer.logout(&token)).await {
            Ok(()) => {
                credential.update(|machine, _| machine.logged_out(&token));
                credential.clear(Area::Logout);
            }
            Err(fault) => {
                let failures = credential.update(|machine, now| machine.logout_failed(&token, now));
                if credential.state(|state| state.retiring.is_empty()) {
                    credential.clear(Area::Logout);
                } else {
                    let message = format!("an old token cannot be logged out: {fault}");
                    credential.raise(Area::Logout, fault.cause.because(message), failures);
                }
            }
        }
    }
}

async fn watch_token(credential: &Credential, issuer: &impl Issuer) -> Infallible {
    let usable = || credential.state(|state| state.usable().map(|issued| issued.token.clone()));
    loop {
        let token = credential.until_some(usable).await;
        tokio::select! {
            biased;
            () = credential.until(|| usable().as_ref() != Some(&token)) => {}
            () = Box::pin(issuer.until_dead(&token)) => credential.mark_dead(&token),
        }
    }
}

/// Follows the health of the datacenter that made the current token.
async fn watch_consul(credential: &Credential, issuer: &impl Issuer) -> Infallible {
    let current_home = || credential.state(|state| state.current.as_ref().map(|issued| issued.token.home));
    let mut home = Home::Local;
    loop {
        home = current_home().unwrap_or(home);
        let mut health = issuer.health(home);
        let present = health.borrow_and_update().clone();
        match present {
            Health::Unreachable(fault) => credential.raise(Area::Outage, fault, u32::MAX),
            Health::Reachable if credential.fault(Area::Outage).is_some() => {
                credential.update(Machine::consul_is_back);
                credential.consul_is_back.notify_waiters();
                credential.clear(Area::Outage);
            }
            Health::Reachable | Health::Unknown => {}
        }
        tokio::select! {
            biased;
            _ = health.changed() => {}
            () = credential.until(|| current_home().is_some_and(|current| current != home)) => {}
        }
    }
}
