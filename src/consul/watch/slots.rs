//! The limit on blocking queries. A token needs a slot to park one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::consul::agent::Connection;
use crate::time::{Moment, sleep_until};

/// Under HTTP/1.1 each is a connection.
const SHARED_SLOTS: usize = 50;
/// Under HTTP/2: connections for watches, and watches on each, of the 250 streams that Consul allows.
const WATCH_CONNECTIONS: usize = 10;
const SLOTS_PER_CONNECTION: usize = 200;
const MULTIPLEXED_SLOTS: usize = WATCH_CONNECTIONS * SLOTS_PER_CONNECTION;

pub struct WatchSlots {
    permits: Arc<Semaphore>,
    free_streams: Arc<Mutex<Vec<Connection>>>,
    open_at: Mutex<Moment>,
    is_multiplexed: AtomicBool,
}

pub struct WatchSlot {
    pub connection: Connection,
    free_streams: Arc<Mutex<Vec<Connection>>>,
    _permit: OwnedSemaphorePermit,
}

impl WatchSlots {
    pub fn new() -> Self {
        Self {
            permits: Arc::new(Semaphore::new(SHARED_SLOTS)),
            free_streams: Arc::default(),
            open_at: Mutex::default(),
            is_multiplexed: AtomicBool::new(false),
        }
    }

    /// Gives out no slot before then, unless Consul speaks HTTP/2.
    pub fn close_until(&self, moment: Moment) {
        *self.open_at.lock() = moment;
    }

    pub fn is_multiplexed(&self) -> bool {
        self.is_multiplexed.load(Relaxed)
    }

    /// Adds the slots that HTTP/2 allows, unless they have been added.
    pub fn enable_multiplexing(&self) {
        let was_multiplexed = self.is_multiplexed.swap(true, Relaxed);
        if was_multiplexed {
            return;
        }
        let mut free_streams = self.free_streams.lock();
        // Slots are taken from the end, so one connection fills up before the next is opened.
        for number in (0..WATCH_CONNECTIONS).rev() {
            free_streams.extend([Connection::Multiplexed(number); SLOTS_PER_CONNECTION]);
        }
        self.permits.add_permits(MULTIPLEXED_SLOTS);
    }

    pub fn in_use(&self) -> usize {
        let total = if self.is_multiplexed() { SHARED_SLOTS + MULTIPLEXED_SLOTS } else { SHARED_SLOTS };
        total - self.permits.available_permits()
    }

    pub async fn take(&self) -> WatchSlot {
        let open_at = *self.open_at.lock();
        while Moment::now() < open_at && !self.is_multiplexed() {
            sleep_until(open_at.min(Moment::now() + Duration::from_secs(1))).await;
        }
        let permit = self.permits.clone().acquire_owned().await.expect("the semaphore is never closed");
        let connection = self.free_streams.lock().pop().unwrap_or(Connection::Shared);
        WatchSlot { connection, free_streams: self.free_streams.clone(), _permit: permit }
    }
}

impl Drop for WatchSlot {
    fn drop(&mut self) {
        if self.connection != Connection::Shared {
            self.free_streams.lock().push(self.connection);
        }
    }
}
