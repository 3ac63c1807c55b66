//! Noticing that a token has died, and that Consul is away, within the connection budget.
//!
//! A token with a *watch slot* parks a blocking query, which Consul ends the moment the token is deleted.
//! The others *follow*: they are read again only when the index of Consul's token table moves. One
//! token at a time is also the *index poller*, and polls for that index and for signs of life.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::sleep;

use super::Token;
use super::agent::{Agent, Connection, Consistency, Reply};
use crate::fault::Fault;
use crate::time::{Moment, Pacer, Rate, sleep_until};

const SHARED_SLOTS: usize = 50;
const POLLS: usize = 3;
/// Under HTTP/2: connections for watches, and watches on each, of the 250 streams that Consul allows.
const WATCH_CONNECTIONS: usize = 10;
const SLOTS_PER_CONNECTION: usize = 200;

/// Consul counts a parked connection until its wait ends, even if we hung up long before.
const WAIT: Duration = Duration::from_secs(60);
const MULTIPLEXED_WAIT: Duration = Duration::from_secs(600);
/// For proxies, and Consul releases, that cut a request after 30 s.
const SHORT_WAIT: Duration = Duration::from_secs(25);

/// Eight a second reads 450 followers within a minute. The burst is three rounds of them.
const POLL_RATE: Rate = Rate::new(Duration::from_millis(125), 1500);
/// Shorter failures, such as a change of leader, are not worth a task event.
const OUTAGE_AFTER: Duration = Duration::from_secs(3);
const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Unknown,
    Reachable,
    Unreachable(Fault),
}

pub struct Watcher {
    pub agent: Arc<Agent>,
    slots: Arc<Semaphore>,
    free_streams: Arc<Mutex<Vec<Connection>>>,
    slots_open_at: Mutex<Moment>,
    is_multiplexed: AtomicBool,
    long_waits_get_cut: AtomicBool,
    index_poller: Semaphore,
    polls: Semaphore,
    pacer: Pacer,
    table_index: watch::Sender<u64>,
    health: watch::Sender<Health>,
    failing_since: Mutex<Option<Moment>>,
}

struct WatchSlot {
    connection: Connection,
    free_streams: Arc<Mutex<Vec<Connection>>>,
    _permit: OwnedSemaphorePermit,
}

impl Drop for WatchSlot {
    fn drop(&mut self) {
        if self.connection != Connection::Shared {
            self.free_streams.lock().push(self.connection);
        }
    }
}

impl Watcher {
    pub(super) fn new(agent: Agent) -> Self {
        Self {
            agent: Arc::new(agent),
            slots: Arc::new(Semaphore::new(SHARED_SLOTS)),
            free_streams: Arc::default(),
            slots_open_at: Mutex::default(),
            is_multiplexed: AtomicBool::new(false),
            long_waits_get_cut: AtomicBool::new(false),
            index_poller: Semaphore::new(1),
            polls: Semaphore::new(POLLS),
            pacer: Pacer::new(POLL_RATE),
            table_index: watch::Sender::new(0),
            health: watch::Sender::new(Health::Unknown),
            failing_since: Mutex::default(),
        }
    }

    /// Polls until the watches of the plugin before us have run out at Consul. Otherwise a few
    /// restarts in a row would use up the agent's 200 connections and lock Nomad out.
    pub fn wait_out_predecessor(&self) {
        *self.slots_open_at.lock() = Moment::now() + WAIT + WAIT / 16;
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Each is a connection under HTTP/1.1, and a stream under HTTP/2.
    pub fn requests_in_flight(&self) -> usize {
        let slots = SHARED_SLOTS
            + if self.is_multiplexed.load(Relaxed) { WATCH_CONNECTIONS * SLOTS_PER_CONNECTION } else { 0 };
        self.agent.calls_in_flight() + POLLS - self.polls.available_permits() + slots
            - self.slots.available_permits()
    }

    /// Keeps [`Self::health`] true while no token is watched.
    pub async fn probe(&self) -> Infallible {
        loop {
            if self.index_poller.available_permits() > 0 {
                let asked = Moment::now();
                self.note(asked, &self.agent.leader().await);
            }
            sleep(5 * SECOND).await;
        }
    }

    /// Ends only when Consul has confirmed that the token is gone.
    pub async fn until_dead(&self, token: &Token) {
        loop {
            tokio::select! {
                () = self.poll_index_until_missing(token) => {}
                () = self.watch_until_missing(token) => {}
            }
            if self.agent.knows(token, Consistency::Consistent).await == Ok(false) {
                return;
            }
            self.pause().await;
        }
    }

    async fn poll_index_until_missing(&self, token: &Token) {
        let _duty = self.index_poller.acquire().await;
        for tick in 1u64.. {
            sleep(SECOND).await;
            let has_followers = self.table_index.receiver_count() > 0;
            if has_followers || self.failing_since.lock().is_some() || tick % 5 == 0 {
                match self.poll(token).await {
                    Ok(None) => return,
                    // Only the index poller may lower the index, as after a restore from a snapshot.
                    Ok(Some(index)) => {
                        _ = self
                            .table_index
                            .send_if_modified(|known| std::mem::replace(known, index) != index)
                    }
                    Err(_) => {}
                }
            }
        }
    }

    async fn watch_until_missing(&self, token: &Token) {
        loop {
            let slot = tokio::select! {
                biased;
                slot = self.take_slot() => slot,
                () = self.follow_until_missing(token) => return,
            };
            if self.park_until_missing(token, Arc::new(slot)).await.is_ok() {
                return;
            }
            self.pause().await;
        }
    }

    async fn follow_until_missing(&self, token: &Token) {
        let mut table_index = self.table_index.subscribe();
        loop {
            match self.poll(token).await {
                Ok(None) => return,
                Ok(Some(read_at)) => _ = table_index.wait_for(|index| *index != read_at).await,
                Err(_) => self.pause().await,
            }
        }
    }

    async fn take_slot(&self) -> WatchSlot {
        let open_at = *self.slots_open_at.lock();
        while Moment::now() < open_at && !self.is_multiplexed.load(Relaxed) {
            sleep_until(open_at.min(Moment::now() + SECOND)).await;
        }
        let permit = self.slots.clone().acquire_owned().await.expect("the semaphore is never closed");
        let connection = self.free_streams.lock().pop().unwrap_or(Connection::Shared);
        WatchSlot { connection, free_streams: self.free_streams.clone(), _permit: permit }
    }

    async fn park_until_missing(&self, token: &Token, slot: Arc<WatchSlot>) -> Result<(), Fault> {
        let (mut index, mut early_returns) = (0, 0);
        loop {
            let wait = match slot.connection {
                _ if self.long_waits_get_cut.load(Relaxed) => SHORT_WAIT,
                Connection::Shared => WAIT,
                Connection::Multiplexed(_) => MULTIPLEXED_WAIT,
            };
            let asked = Moment::now();
            let reply = self.park(token, slot.clone(), index, wait).await;
            let parked_for = Moment::now().since(asked);
            let Some(reply) = reply.inspect_err(|_| self.suspect_cut(parked_for))? else { return Ok(()) };
            self.learn(&reply);
            index = reply.index.max(1);

            // Any login since the last reply sends the query straight back, so a busy cluster could make it spin.
            early_returns = if parked_for < wait { early_returns + 1 } else { 0 };
            if early_returns > 3 {
                early_returns = 2;
                self.pause().await;
            }
        }
    }

    /// Under HTTP/1.1 the query runs to its end and keeps the slot, even when nobody waits for it
    /// any longer, since it takes up one of Consul's connections either way.
    async fn park(
        &self,
        token: &Token,
        slot: Arc<WatchSlot>,
        index: u64,
        wait: Duration,
    ) -> Result<Option<Reply>, Fault> {
        let (agent, token) = (self.agent.clone(), token.clone());
        let query = async move {
            let query = [("index", index.to_string()), ("wait", format!("{}s", wait.as_secs()))];
            agent
                .read_token(slot.connection, &token, |to| {
                    to.query(&query).timeout(wait + wait / 16 + 10 * SECOND)
                })
                .await
        };
        match self.is_multiplexed.load(Relaxed) {
            true => query.await,
            false => tokio::spawn(query).await.unwrap_or_else(|error| Err(Fault::of_node(error.into()))),
        }
    }

    /// A query that failed after a long wait, with Consul still answering others, was cut on the way.
    fn suspect_cut(&self, parked_for: Duration) {
        if parked_for > SHORT_WAIT + 3 * SECOND && self.failing_since.lock().is_none() {
            self.long_waits_get_cut.store(true, Relaxed);
        }
    }

    /// The table's index, or `None` if the token was not found.
    async fn poll(&self, token: &Token) -> Result<Option<u64>, Fault> {
        self.pacer.turn().await;
        let _turn = self.polls.acquire().await;
        let asked = Moment::now();
        let reply = self.agent.read_token(Connection::Shared, token, |to| to).await;
        self.note(asked, &reply);
        Ok(reply?.inspect(|reply| self.learn(reply)).map(|reply| reply.index))
    }

    fn learn(&self, reply: &Reply) {
        self.table_index
            .send_if_modified(|known| std::mem::replace(known, reply.index.max(*known)) < reply.index);
        if reply.is_http2 && !self.is_multiplexed.swap(true, Relaxed) {
            let slots = (0..WATCH_CONNECTIONS * SLOTS_PER_CONNECTION)
                .rev()
                .map(|slot| Connection::Multiplexed(slot / SLOTS_PER_CONNECTION));
            self.free_streams.lock().extend(slots);
            self.slots.add_permits(WATCH_CONNECTIONS * SLOTS_PER_CONNECTION);
        }
    }

    fn note<T>(&self, asked: Moment, result: &Result<T, Fault>) {
        let mut failing_since = self.failing_since.lock();
        *failing_since = result.is_err().then(|| failing_since.unwrap_or(asked));
        let has_lasted = failing_since.is_some_and(|since| Moment::now().since(since) >= OUTAGE_AFTER);
        self.health.send_if_modified(|health| {
            *health = match (result, &*health) {
                (Ok(_), Health::Reachable) | (Err(_), Health::Unreachable(_)) => return false,
                (Err(_), Health::Reachable) if !has_lasted => return false,
                (Err(fault), _) => Health::Unreachable(fault.clone()),
                (Ok(_), _) => Health::Reachable,
            };
            true
        });
    }

    /// Before trying again. During an outage only the index poller, or else the probe, keeps calling.
    async fn pause(&self) {
        sleep(SECOND.mul_f64(0.5 + fastrand::f64())).await;
        let _ = self.health().wait_for(|health| !matches!(health, Health::Unreachable(_))).await;
        self.pacer.turn().await;
    }
}
