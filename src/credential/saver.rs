//! Keeping the record of a credential and its consumers on disk.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use serde::Serialize;

use super::handle::Credential;
use super::problems::Area;
use crate::background::Background;
use crate::fault::Cause;
use crate::state::Records;
use crate::time::Backoff;

const LONGEST_BACKOFF: Duration = Duration::from_secs(2);

pub trait Store {
    /// Writes the record as it is now, unless the disk has that already.
    async fn save(&self) -> Result<()>;
}

/// Saves after each change. Changes that come during a write go into one further write.
pub async fn keep_saved(credential: &Credential, store: &impl Store) -> Infallible {
    let mut retry = Backoff::default();
    loop {
        let (change, version) = (credential.next_change(), credential.version());
        let saved = Box::pin(store.save()).await;
        credential.save_attempted(version);
        match saved {
            Ok(()) => {
                retry = Backoff::default();
                credential.clear(Area::Store);
                change.await;
            }
            Err(error) => {
                let failures = credential.back_off(&mut retry, LONGEST_BACKOFF);
                let message = format!("its record is not stored, so a crash would leak the token: {error:#}");
                credential.raise(Area::Store, Cause::Node.because(message), failures);
                tokio::select! {
                    biased;
                    () = change => {}
                    () = credential.clock.sleep_until(retry.due) => {}
                }
            }
        }
    }
}

/// One record's file, and what it is known to hold.
pub struct RecordFile<T> {
    dir: PathBuf,
    pub name: String,
    saved: Mutex<Option<T>>,
    /// Locked during each write. Once it is set, a write that was on its way does nothing.
    is_removed: Arc<Mutex<bool>>,
    background: Background,
}

impl<T: PartialEq + Serialize + Send + Sync + 'static> RecordFile<T> {
    /// `saved` is a record that need not be written.
    pub fn new(dir: PathBuf, name: String, saved: Option<T>, background: Background) -> Self {
        Self { dir, name, saved: Mutex::new(saved), is_removed: Arc::default(), background }
    }

    pub async fn save(&self, record: T) -> Result<()> {
        if self.saved.lock().as_ref() == Some(&record) {
            return Ok(());
        }
        self.forget_content();
        let (dir, name, is_removed) = (self.dir.clone(), self.name.clone(), self.is_removed.clone());
        let written = self.background.blocking(move || {
            let is_removed = is_removed.lock();
            if !*is_removed {
                Records::open(&dir)?.write(&name, &record)?;
            }
            anyhow::Ok(record)
        });
        let record = written.await?;
        *self.saved.lock() = Some(record);
        Ok(())
    }

    /// The next save writes, whether or not the record has changed.
    pub fn forget_content(&self) {
        *self.saved.lock() = None;
    }

    pub async fn remove(&self) {
        let (dir, name, is_removed) = (self.dir.clone(), self.name.clone(), self.is_removed.clone());
        let removed = self.background.blocking(move || {
            *is_removed.lock() = true;
            if let Ok(records) = Records::open(&dir) {
                records.remove(&name);
            }
        });
        removed.await
    }
}
