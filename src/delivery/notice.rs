//! The consumer that tells a task of each new token, once its files are written.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::files::{Files, Written};
use crate::credential::{Area, Credential, TokenEvent};
use crate::fault::Fault;
use crate::state::{Consumer, NoticeState, Token, TokenState};
use crate::time::{Backoff, Moment};

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);

pub trait Notifier {
    /// `id` is the same only when a notice is repeated, as after a crash. After an error it is tried again.
    async fn notify(&self, token: &Token, id: &str) -> Result<Notified, Fault>;
}

pub enum Notified {
    /// With what was done, if anything, such as "sent SIGHUP".
    Yes(Option<String>),
    /// The task is left alone, and goes on with its token until that expires.
    Spared,
    /// The task has ended or is being stopped, so there is nobody to tell.
    NotRunning,
    /// A later token came before the task had heard of this one.
    Superseded,
}

pub struct Notice {
    state: Mutex<NoticeState>,
    is_task_running: AtomicBool,
    splay: Duration,
    logout_delay: Duration,
}

impl Notice {
    pub fn new(state: NoticeState, splay: Duration, logout_delay: Duration) -> Self {
        Self { state: Mutex::new(state), is_task_running: AtomicBool::new(false), splay, logout_delay }
    }

    pub fn state(&self) -> NoticeState {
        self.state.lock().clone()
    }

    pub fn is_pending(&self, tokens: &TokenState) -> bool {
        let state = self.state.lock();
        state.was_incomplete
            || tokens.current.as_ref().is_some_and(|issued| issued.serial > state.known_serial)
    }

    /// The task is to start with this token, so it needs no notice of it.
    pub fn start_with(&self, credential: &Credential, serial: u32) {
        *self.state.lock() = NoticeState { known_serial: serial, ..NoticeState::default() };
        credential.acknowledge(Consumer::Notice, serial, Duration::ZERO);
    }

    pub fn set_task_running(&self, credential: &Credential, is_running: bool) {
        self.is_task_running.store(is_running, Relaxed);
        credential.changed();
    }

    pub async fn run(&self, credential: &Credential, files: &Files, notifier: &impl Notifier) -> Infallible {
        let mut retry = Backoff::default();
        loop {
            credential.until_some(|| self.news(credential, files)).await;
            // Boxed, as the loop spends nearly all its life in the wait above.
            match Box::pin(self.tell(credential, files, notifier)).await {
                Ok(()) => retry = Backoff::default(),
                Err(fault) => {
                    credential.raise(Area::Notice, fault, credential.back_off(&mut retry, LONGEST_BACKOFF));
                    credential.clock.sleep_until(retry.due).await;
                }
            }
        }
    }

    async fn tell(
        &self,
        credential: &Credential,
        files: &Files,
        notifier: &impl Notifier,
    ) -> Result<(), Fault> {
        self.wait_out_splay(credential).await;
        // Tokens that came during the splay merge into one notice.
        let Written { issued, is_complete } = credential.until_some(|| self.news(credential, files)).await;
        let reason = credential.state(|state| state.last_change.map(|(_, reason)| reason));
        let id = format!("{}{}", issued.token.accessor, if is_complete { "" } else { "/incomplete" });

        match notifier.notify(&issued.token, &id).await? {
            Notified::Yes(notice) => {
                *self.state.lock() =
                    NoticeState { known_serial: issued.serial, was_incomplete: !is_complete, due_at: None };
                if let Some(reason) = reason {
                    credential.emit(TokenEvent::Replaced { reason, notice });
                }
                // The file that could not be written holds an earlier token, which must stay valid.
                if is_complete {
                    credential.acknowledge(Consumer::Notice, issued.serial, self.logout_delay);
                } else {
                    credential.changed();
                }
            }
            Notified::Spared => {
                *self.state.lock() = NoticeState { known_serial: issued.serial, ..NoticeState::default() };
                if let Some(reason) = reason {
                    let notice = Some("a batch is not restarted for that, and has it in its files".into());
                    credential.emit(TokenEvent::Replaced { reason, notice });
                }
                credential.acknowledge(
                    Consumer::Notice,
                    issued.serial,
                    issued.token.lifetime.unwrap_or_default(),
                );
            }
            Notified::NotRunning => self.set_task_running(credential, false),
            Notified::Superseded => return Ok(()),
        }
        credential.clear(Area::Notice);
        Ok(())
    }

    /// What the files hold, if the running task has yet to hear of it.
    fn news(&self, credential: &Credential, files: &Files) -> Option<Written> {
        let written = files.written(credential)?;
        let state = self.state.lock();
        let is_new = written.issued.serial > state.known_serial;
        let is_completed = state.was_incomplete && written.is_complete;
        (self.is_task_running.load(Relaxed) && (is_new || is_completed)).then_some(written)
    }

    async fn wait_out_splay(&self, credential: &Credential) {
        let now = credential.clock.now();
        let longest = credential.state(|tokens| longest_splay(self.splay, tokens, now));
        let wait = longest.mul_f64(credential.random());
        if wait.is_zero() {
            return;
        }
        // The time is stored, so that a new daemon does not begin the splay again.
        let due = *self.state.lock().due_at.get_or_insert(now + wait);
        credential.changed();
        credential.clock.sleep_until(due).await;
    }
}

/// The notice leaves the task at least half of what remains of a token that it still uses.
fn longest_splay(splay: Duration, tokens: &TokenState, now: Moment) -> Duration {
    let mut longest = splay;
    for old in tokens.retiring.iter().filter(|old| old.used_by.contains(&Consumer::Notice)) {
        if let Some(end) = old.issued.expires_at() {
            longest = longest.min(end.since(now) / 2);
        }
    }
    longest
}
