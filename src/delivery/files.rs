//! The consumer that keeps the live token in a task's files.

use std::convert::Infallible;
use std::time::Duration;

use parking_lot::Mutex;

use crate::credential::{Area, Credential};
use crate::fault::Fault;
use crate::state::{Consumer, IssuedToken, Token};
use crate::time::Backoff;

const LONGEST_BACKOFF: Duration = Duration::from_secs(5);
/// After this many failures the task hears of the token all the same. Otherwise one file that cannot be
/// written would keep the process on a dead token.
const FAILURES_BEFORE_NOTICE: u32 = 4;

pub trait FileWriter {
    /// Tries every file, and leaves alone those that hold the token already.
    async fn write(&self, token: &Token) -> Result<(), Fault>;
}

/// Nothing is stored: a new daemon looks at the files themselves.
#[derive(Default)]
pub struct Files(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    /// The serial of the token that was last written, and whether to all files.
    written: Option<(u32, bool)>,
    is_overwritten: bool,
}

/// The live token, as far as the files hold it.
#[derive(Clone, Debug, PartialEq)]
pub struct Written {
    pub issued: IssuedToken,
    pub is_complete: bool,
}

impl Files {
    pub fn written(&self, credential: &Credential) -> Option<Written> {
        let issued = credential.live_token()?;
        match self.0.lock().written {
            Some((serial, is_complete)) if serial == issued.serial => Some(Written { issued, is_complete }),
            _ => None,
        }
    }

    /// The live token, once every file holds it.
    pub fn delivered(&self, credential: &Credential) -> Option<IssuedToken> {
        let written = self.written(credential)?;
        written.is_complete.then_some(written.issued)
    }

    /// Somebody else wrote to the task's files.
    pub fn rewrite(&self, credential: &Credential) {
        self.0.lock().is_overwritten = true;
        credential.changed();
    }

    pub async fn run(&self, credential: &Credential, writer: &impl FileWriter) -> Infallible {
        loop {
            let issued = credential.until_some(|| self.next_to_write(credential)).await;
            // Boxed, as the loop spends nearly all its life in the wait above.
            Box::pin(self.write_until_done(credential, writer, issued)).await;
        }
    }

    fn next_to_write(&self, credential: &Credential) -> Option<IssuedToken> {
        let issued = credential.live_token()?;
        let progress = self.0.lock();
        let is_up_to_date = progress.written == Some((issued.serial, true)) && !progress.is_overwritten;
        if is_up_to_date { None } else { Some(issued) }
    }

    /// Also ends when the token is no longer the live one.
    async fn write_until_done(&self, credential: &Credential, writer: &impl FileWriter, issued: IssuedToken) {
        let mut retry = Backoff::default();
        loop {
            self.0.lock().is_overwritten = false;
            let Err(fault) = writer.write(&issued.token).await else { break };
            let failures = credential.back_off(&mut retry, LONGEST_BACKOFF);
            credential.raise(Area::Files, fault, failures);
            if failures >= FAILURES_BEFORE_NOTICE && self.written(credential).is_none() {
                self.0.lock().written = Some((issued.serial, false));
                credential.changed();
            }
            tokio::select! {
                biased;
                () = credential.until(|| credential.live_token().as_ref() != Some(&issued)) => return,
                () = credential.clock.sleep_until(retry.due) => {}
            }
        }
        self.0.lock().written = Some((issued.serial, true));
        credential.clear(Area::Files);
        credential.acknowledge(Consumer::Files, issued.serial, Duration::ZERO);
    }
}
