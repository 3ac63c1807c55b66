//! When to log in, replace and log out. Pure: the time and the seed are arguments.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::consul::Urgency;
use crate::fault::{Cause, Fault};
use crate::state::{Consumer, IssuedToken, Reason, RetiringToken, Token, TokenState};
use crate::time::{Backoff, Moment, Rate};

pub const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
/// While a task waits to start.
const LONGEST_FIRST_BACKOFF: Duration = Duration::from_secs(5);
/// How long a new token may be denied while it spreads to Consul's other servers.
const CONFIRM_WITHIN: Duration = Duration::from_secs(10);
/// Whatever keeps deleting a task's tokens cannot make it restart in a tight loop.
const REPLACEMENT_RATE: Rate = Rate::new(Duration::from_secs(10), 5);
/// With this many old tokens waiting for their logout, a token that works is replaced only for its
/// expiry. So the record stays small while logouts fail.
pub(super) const MOST_RETIRING: usize = 16;

/// What is to be done next, and from when.
pub type Due<A> = Option<(Moment, A)>;

#[derive(Debug, PartialEq)]
pub enum Acquire {
    Login(Urgency),
    Confirm(Token),
}

/// Getting a token and logging old ones out are independent. For each of the two, the caller asks what
/// is next, does it when it is due, and reports the outcome. Other calls may come at any time.
#[derive(Debug)]
pub struct Machine {
    state: TokenState,
    // The rest is lost in a crash, which costs no more than an early retry.
    random: fastrand::Rng,
    denied_since: Option<Moment>,
    replacements: Rate,
    login_retry: Backoff,
    confirm_retry: Backoff,
    logout_retry: Backoff,
    refused_logins: u32,
    /// No token is wanted until somebody asks for one.
    pub is_dormant: bool,
}

impl IssuedToken {
    pub fn expires_at(&self) -> Option<Moment> {
        self.token.lifetime.map(|lifetime| self.issued_at + lifetime)
    }

    pub fn has_expired(&self, now: Moment) -> bool {
        self.expires_at().is_some_and(|end| end <= now)
    }
}

impl TokenState {
    /// `current`, unless it is known to be dead.
    pub fn usable(&self) -> Option<&IssuedToken> {
        match self.replace_reason {
            Some(Reason::Revoked | Reason::Expired) => None,
            _ => self.current.as_ref(),
        }
    }

    pub fn is_closed(&self) -> bool {
        self.consumers.is_empty()
    }

    pub fn accessors(&self) -> Vec<String> {
        let retiring = self.retiring.iter().map(|old| &old.issued);
        let all = self.candidate.iter().chain(&self.current).chain(retiring).chain(&self.pinned);
        Vec::from_iter(BTreeSet::from_iter(all.map(|issued| issued.token.accessor.clone())))
    }

    /// Stored moments count from a boot, so after a reboot the age of a token is not known. One that
    /// expires is therefore renewed at once.
    pub fn after_reboot(&mut self) {
        self.last_change = None;
        for old in &mut self.retiring {
            old.keep_until = Moment::ZERO;
        }
        let retiring = self.retiring.iter_mut().map(|old| &mut old.issued);
        for issued in
            self.candidate.iter_mut().chain(&mut self.current).chain(retiring).chain(&mut self.pinned)
        {
            issued.issued_at = Moment::ZERO;
            issued.renew_at = issued.renew_at.and(Some(Moment::ZERO));
        }
    }
}

impl Machine {
    pub fn new(state: TokenState, seed: u64) -> Self {
        let mut machine = Self {
            state,
            random: fastrand::Rng::with_seed(seed),
            denied_since: None,
            replacements: REPLACEMENT_RATE,
            login_retry: Backoff::default(),
            confirm_retry: Backoff::default(),
            logout_retry: Backoff::default(),
            refused_logins: 0,
            is_dormant: false,
        };
        machine.retire_all_if_closed();
        machine
    }

    pub fn state(&self) -> &TokenState {
        &self.state
    }

    pub fn random(&mut self) -> &mut fastrand::Rng {
        &mut self.random
    }

    /// The logins that Consul has refused since [`Self::hurry`], or since one succeeded.
    pub fn refused_logins(&self) -> u32 {
        self.refused_logins
    }

    // ---- News from consumers and from Consul

    /// The consumer has moved on to the token with this serial. Earlier ones stay valid for `delay`.
    pub fn acknowledge(&mut self, consumer: Consumer, serial: u32, delay: Duration, now: Moment) {
        for old in &mut self.state.retiring {
            if old.issued.serial < serial && old.used_by.remove(&consumer) {
                old.keep_until = old.keep_until.max(now + delay);
            }
        }
    }

    pub fn detach(&mut self, consumer: Consumer) {
        self.state.consumers.remove(&consumer);
        for old in &mut self.state.retiring {
            old.used_by.remove(&consumer);
        }
        self.retire_all_if_closed();
    }

    pub fn request_rotation(&mut self, now: Moment) {
        if self.state.current.is_some() {
            self.state.replace_reason.get_or_insert(Reason::Requested);
            self.login_retry.due = now;
        }
    }

    /// Consul has confirmed that the token is gone.
    pub fn mark_dead(&mut self, token: &Token, now: Moment) {
        if let Some(current) = self.state.usable()
            && current.token.accessor == token.accessor
        {
            let reason = if current.has_expired(now) { Reason::Expired } else { Reason::Revoked };
            self.state.replace_reason = Some(reason);
        }
    }

    /// Forgets earlier failures, since somebody now waits for a token.
    pub fn hurry(&mut self) {
        self.login_retry = Backoff::default();
        self.refused_logins = 0;
    }

    /// After an outage, the credentials of a node spread their retries over a second.
    pub fn consul_is_back(&mut self, now: Moment) {
        let soon = now + Duration::from_secs(1).mul_f64(self.random.f64());
        for retry in [&mut self.login_retry, &mut self.confirm_retry, &mut self.logout_retry] {
            retry.due = retry.due.min(soon);
        }
    }

    // ---- Getting a token

    pub fn next_acquire(&self) -> Due<Acquire> {
        let state = &self.state;
        if state.is_closed() {
            return None;
        }
        if let Some(candidate) = &state.candidate {
            return Some((self.confirm_retry.due, Acquire::Confirm(candidate.token.clone())));
        }
        let wanted_at = match state.usable() {
            _ if self.is_dormant => return None,
            None => Moment::ZERO,
            Some(_) if state.replace_reason.is_some() && state.retiring.len() < MOST_RETIRING => Moment::ZERO,
            Some(current) => current.renew_at?,
        };
        let urgency = if state.current.is_none() { Urgency::First } else { Urgency::Renewal };
        let due = wanted_at.max(self.login_retry.due).max(self.replacements.allowed_at());
        Some((due, Acquire::Login(urgency)))
    }

    pub fn logged_in(&mut self, token: Token, sent_at: Moment) {
        self.state.candidate = Some(self.issue(token, sent_at));
        self.denied_since = None;
        self.confirm_retry = Backoff::default();
        self.refused_logins = 0;
        // The last consumer may have detached while the login was in flight.
        self.retire_all_if_closed();
    }

    /// Takes a token that somebody else holds too. It is not logged out before the close, and it becomes
    /// the current token only if there is none.
    pub fn pin(&mut self, token: Token, sent_at: Moment) {
        let issued = self.issue(token, sent_at);
        self.state.current.get_or_insert_with(|| issued.clone());
        self.state.pinned.push(issued);
        self.retire_all_if_closed();
    }

    fn issue(&mut self, token: Token, sent_at: Moment) -> IssuedToken {
        // Renewing by two thirds of its life leaves a third for outages. The random part spreads replicas.
        let share = 2.0 / 3.0 - self.random.f64() / 15.0;
        let renew_at = token.lifetime.map(|lifetime| sent_at + lifetime.mul_f64(share));
        let serial = self.state.current.as_ref().map_or(0, |current| current.serial + 1);
        IssuedToken { token, serial, issued_at: sent_at, renew_at }
    }

    /// Returns the number of failures in a row, as the other `_failed` methods do.
    pub fn login_failed(&mut self, fault: &Fault, now: Moment) -> u32 {
        if !fault.is_transient() || fault.cause == Cause::Jwt {
            self.refused_logins += 1;
        }
        let ceiling = if self.state.current.is_none() { LONGEST_FIRST_BACKOFF } else { LONGEST_BACKOFF };
        let ceiling = self.shortened_near_expiry(ceiling, now);
        self.login_retry.fail(now, ceiling, &mut self.random)
    }

    pub fn confirmed(&mut self, now: Moment) {
        let state = &mut self.state;
        let Some(new) = state.candidate.take() else { return };
        let old_is_alive = state.usable().is_some();
        let reason = state.replace_reason.take();
        self.login_retry = Backoff::default();
        let Some(old) = state.current.replace(new) else { return };

        let by_age = if old.has_expired(now) { Reason::Expired } else { Reason::Expiring };
        state.last_change = Some((now, reason.unwrap_or(by_age)));
        state.rotations = state.rotations.saturating_add(1);
        self.replacements.spend(now);
        let is_pinned = state.pinned.iter().any(|pinned| pinned.token == old.token);
        if old_is_alive && !is_pinned {
            let used_by = state.consumers.clone();
            state.retiring.push(RetiringToken { issued: old, used_by, keep_until: Moment::ZERO });
        }
    }

    pub fn confirm_failed(&mut self, now: Moment) -> u32 {
        let ceiling = self.shortened_near_expiry(CONFIRM_WITHIN / 2, now);
        self.confirm_retry.fail(now, ceiling, &mut self.random)
    }

    /// Consul does not know the candidate. Returns a fault, with its count, once that has lasted too long.
    pub fn denied(&mut self, now: Moment) -> Option<(Fault, u32)> {
        let denied_for = now.since(*self.denied_since.get_or_insert(now));
        let has_expired = self.state.candidate.as_ref()?.has_expired(now);
        if has_expired {
            self.discard_candidate();
            return None;
        }
        if denied_for < CONFIRM_WITHIN {
            self.confirm_retry.fail(now, Duration::from_millis(500), &mut self.random);
            return None;
        }
        let fault = Cause::Unconfirmed.because(
            "Consul still denies a new token 10 s after the login: check replication between its servers",
        );
        if self.state.retiring.len() >= MOST_RETIRING {
            return Some((fault, self.confirm_failed(now)));
        }
        self.discard_candidate();
        let failures = self.login_failed(&fault, now);
        Some((fault, failures))
    }

    /// However long the trouble has lasted, we try several times before the token runs out.
    fn shortened_near_expiry(&self, ceiling: Duration, now: Moment) -> Duration {
        match self.state.usable().and_then(IssuedToken::expires_at) {
            Some(end) if now < end => (end.since(now) / 4).clamp(Duration::from_millis(250), ceiling),
            _ => ceiling,
        }
    }

    // ---- Logging out

    pub fn next_logout(&self) -> Due<Token> {
        let mut next: Due<&Token> = None;
        for old in &self.state.retiring {
            let released_at = old.used_by.is_empty().then_some(old.keep_until);
            // An expired token is of no use to its consumers, so its logout need not wait for them.
            let expired_at = old.issued.expires_at().map(|end| end + CONFIRM_WITHIN);
            let Some(due) = released_at.into_iter().chain(expired_at).min() else { continue };
            let due = due.max(self.logout_retry.due);
            if next.is_none_or(|(sooner, _)| due < sooner) {
                next = Some((due, &old.issued.token));
            }
        }
        next.map(|(due, token)| (due, token.clone()))
    }

    pub fn logged_out(&mut self, token: &Token) {
        self.state.retiring.retain(|old| old.issued.token != *token);
        self.logout_retry = Backoff::default();
    }

    pub fn logout_failed(&mut self, token: &Token, now: Moment) -> u32 {
        // Consul deletes an expired token by itself, so we stop trying.
        self.state.retiring.retain(|old| old.issued.token != *token || !old.issued.has_expired(now));
        // To the back, so that a token that cannot be logged out holds up no other.
        self.state.retiring.sort_by_key(|old| old.issued.token == *token);
        self.logout_retry.fail(now, LONGEST_BACKOFF, &mut self.random)
    }

    fn discard_candidate(&mut self) {
        if let Some(candidate) = self.state.candidate.take() {
            self.retire_now(candidate);
        }
    }

    fn retire_now(&mut self, issued: IssuedToken) {
        self.state.retiring.push(RetiringToken {
            issued,
            used_by: BTreeSet::new(),
            keep_until: Moment::ZERO,
        });
    }

    fn retire_all_if_closed(&mut self) {
        if !self.state.is_closed() {
            return;
        }
        self.discard_candidate();
        if let Some(alive) = self.state.usable().cloned() {
            self.retire_now(alive);
        }
        for pinned in std::mem::take(&mut self.state.pinned) {
            if self.state.current.as_ref().is_none_or(|current| current.token != pinned.token) {
                self.retire_now(pinned);
            }
        }
        self.state.current = None;
        self.state.replace_reason = None;
        for old in &mut self.state.retiring {
            old.keep_until = Moment::ZERO;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::secret::Secret;
    use crate::state::{Home, Scope};

    const NOW: Moment = Moment::ZERO;

    fn machine() -> Machine {
        let consumers = [Consumer::Files, Consumer::Notice].into();
        Machine::new(TokenState { consumers, ..TokenState::default() }, 1)
    }

    fn token(number: usize) -> Token {
        let (accessor, secret) = (number.to_string(), Secret::new("s"));
        Token { accessor, secret, lifetime: None, home: Home::Local, scope: Scope::default() }
    }

    fn adopt(machine: &mut Machine, number: usize) {
        machine.logged_in(token(number), NOW);
        machine.confirmed(NOW);
    }

    #[test]
    fn an_old_token_waits_for_every_consumer_and_for_the_longest_delay() {
        let mut machine = machine();
        adopt(&mut machine, 0);
        adopt(&mut machine, 1);
        machine.acknowledge(Consumer::Notice, 1, Duration::from_secs(60), NOW);
        assert_eq!(machine.next_logout(), None);
        machine.acknowledge(Consumer::Files, 1, Duration::ZERO, NOW);
        assert_eq!(machine.next_logout(), Some((NOW + Duration::from_secs(60), token(0))));
    }

    #[test]
    fn a_pinned_token_outlasts_rotations_and_goes_at_the_close() {
        let mut machine = machine();
        machine.pin(token(0), NOW);
        machine.pin(token(1), NOW);
        assert_eq!(machine.state().usable().unwrap().token, token(0));
        adopt(&mut machine, 2);
        assert!(machine.state().retiring.is_empty());
        machine.detach(Consumer::Files);
        machine.detach(Consumer::Notice);
        assert_eq!(
            (machine.state().accessors(), machine.state().retiring.len()),
            (["0", "1", "2"].map(Into::into).into(), 3)
        );
    }

    #[test]
    fn a_dormant_credential_replaces_its_token_only_when_woken() {
        let mut machine = machine();
        adopt(&mut machine, 0);
        machine.is_dormant = true;
        machine.mark_dead(&token(0), NOW);
        assert_eq!(machine.next_acquire(), None);
        machine.is_dormant = false;
        assert_eq!(machine.next_acquire(), Some((NOW, Acquire::Login(Urgency::Renewal))));
    }

    #[test]
    fn a_login_that_ends_after_the_close_is_logged_out() {
        let mut machine = machine();
        machine.detach(Consumer::Files);
        machine.detach(Consumer::Notice);
        machine.logged_in(token(0), NOW);
        assert_eq!((machine.next_acquire(), machine.next_logout()), (None, Some((NOW, token(0)))));
    }

    #[test]
    fn tokens_that_cannot_be_logged_out_do_not_pile_up() {
        let mut machine = machine();
        let mut now = NOW;
        adopt(&mut machine, 0);
        for number in 1..200 {
            now = now + CONFIRM_WITHIN;
            machine.request_rotation(now);
            match machine.next_acquire() {
                Some((_, Acquire::Login(_))) => machine.logged_in(token(number), now),
                Some((_, Acquire::Confirm(_))) if number % 5 == 0 => machine.confirmed(now),
                Some((_, Acquire::Confirm(_))) => _ = machine.denied(now),
                None => {}
            }
        }
        assert_eq!(machine.state().retiring.len(), MOST_RETIRING);
    }
}
