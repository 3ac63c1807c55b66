//! Noticing that a token has died, and that Consul is away, within the connection budget.
//!
//! A token with a *watch slot* parks a blocking query, which Consul ends the moment the token is deleted.
//! The others are *polled*: they are read again only when the index of Consul's token table moves. One
//! token at a time is also the *index poller*, and asks for that index and for signs of life. When a
//! reply shows that a snapshot was restored, every token is read again.

mod cuts;
mod slots;
mod table;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use self::cuts::CutDetector;
use self::slots::{WatchSlot, WatchSlots};
use self::table::TokenTable;
use super::agent::{Agent, Connection, Consistency, Reply};
use crate::fault::Fault;
use crate::state::Token;
use crate::time::{Moment, Pacer, Rate};

const POLLS: usize = 3;

/// Consul counts a parked connection until its wait ends, even if we hung up long before.
const WAIT: Duration = Duration::from_secs(60);
const MULTIPLEXED_WAIT: Duration = Duration::from_secs(600);
/// Consul answers a query with this index at once.
const NO_INDEX: u64 = 0;

/// Eight a second reads 450 polled tokens within a minute. The burst is three rounds of them.
const POLL_RATE: Rate = Rate::new(Duration::from_millis(125), 1500);
/// A busy cluster uses up `POLL_RATE`, so the reads after a restore have an allowance of their own.
const RESTORE_RATE: Rate = Rate::new(Duration::from_millis(125), 2500);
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
    slots: WatchSlots,
    cuts: Mutex<CutDetector>,
    index_poller: Semaphore,
    polls: Semaphore,
    poll_pacer: Pacer,
    restore_pacer: Pacer,
    /// Only polled tokens subscribe to this.
    table: watch::Sender<TokenTable>,
    /// Every token subscribes to this, so it is apart from `table`, which changes at each login.
    restored: watch::Sender<()>,
    health: watch::Sender<Health>,
    failing_since: Mutex<Option<Moment>>,
}

impl Watcher {
    pub(super) fn new(agent: Agent) -> Self {
        Self {
            agent: Arc::new(agent),
            slots: WatchSlots::new(),
            cuts: Mutex::default(),
            index_poller: Semaphore::new(1),
            polls: Semaphore::new(POLLS),
            poll_pacer: Pacer::new(POLL_RATE),
            restore_pacer: Pacer::new(RESTORE_RATE),
            table: watch::Sender::default(),
            restored: watch::Sender::default(),
            health: watch::Sender::new(Health::Unknown),
            failing_since: Mutex::default(),
        }
    }

    /// Polls until the watches of the daemon before us have run out at Consul. Otherwise a few
    /// restarts in a row would use up the agent's 200 connections and lock Nomad out.
    pub fn wait_out_predecessor(&self) {
        self.slots.close_until(Moment::now() + WAIT + WAIT / 16);
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.health.subscribe()
    }

    /// Each is a connection under HTTP/1.1, and a stream under HTTP/2.
    pub fn requests_in_flight(&self) -> usize {
        let polls = POLLS - self.polls.available_permits();
        self.agent.calls_in_flight() + polls + self.slots.in_use()
    }

    /// Keeps [`Self::health`] true while no token is watched.
    pub async fn probe(&self) -> Infallible {
        loop {
            let has_index_poller = self.index_poller.available_permits() == 0;
            if !has_index_poller {
                let sent = Moment::now();
                let leader = self.agent.leader().await;
                self.update_health(sent, leader.as_ref().err());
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
                () = self.read_after_restores_until_missing(token) => {}
            }
            if self.agent.knows(token, Consistency::Consistent).await == Ok(false) {
                return;
            }
            self.pause(&self.poll_pacer).await;
        }
    }

    async fn poll_index_until_missing(&self, token: &Token) {
        let _duty = self.index_poller.acquire().await;
        // The poller before may have ended because its token is gone, and a reply to a missing token has
        // no index. So the first poll is sent at once, or each dead token in line would add a second.
        for tick in 0u64.. {
            let has_polled_tokens = self.table.receiver_count() > 0;
            let is_failing = self.failing_since.lock().is_some();
            if has_polled_tokens || is_failing || tick % 5 == 0 {
                self.poll_pacer.turn().await;
                if self.poll(token).await == Ok(None) {
                    return;
                }
            }
            sleep(SECOND).await;
        }
    }

    async fn watch_until_missing(&self, token: &Token) {
        loop {
            let slot = tokio::select! {
                biased;
                slot = self.slots.take() => slot,
                () = self.poll_until_missing(token) => return,
            };
            if self.park_until_missing(token, Arc::new(slot)).await.is_ok() {
                return;
            }
            self.pause(&self.poll_pacer).await;
        }
    }

    /// A query that reaches Consul 1.8 just after a restore parks even if its token is gone, and a polled
    /// token may be far back in the queue. So each token is read at a restore, whatever else watches it.
    async fn read_after_restores_until_missing(&self, token: &Token) {
        let mut restored = self.restored.subscribe();
        loop {
            restored.changed().await.expect("the watcher holds the sender");
            self.restore_pacer.turn().await;
            loop {
                match self.poll(token).await {
                    Ok(None) => return,
                    Ok(Some(_)) => break,
                    Err(_) => self.pause(&self.restore_pacer).await,
                }
            }
        }
    }

    async fn poll_until_missing(&self, token: &Token) {
        let mut table = self.table.subscribe();
        loop {
            self.poll_pacer.turn().await;
            match self.poll(token).await {
                Ok(None) => return,
                Ok(Some(read_at)) => {
                    table
                        .wait_for(|table| table.index != read_at)
                        .await
                        .expect("the watcher holds the sender");
                }
                Err(_) => self.pause(&self.poll_pacer).await,
            }
        }
    }

    async fn park_until_missing(&self, token: &Token, slot: Arc<WatchSlot>) -> Result<(), Fault> {
        let longest_wait = match slot.connection {
            Connection::Shared => WAIT,
            Connection::Multiplexed(_) => MULTIPLEXED_WAIT,
        };
        let mut index = NO_INDEX;
        let mut early_returns = 0;
        loop {
            let sent = Moment::now();
            let wait = self.cuts.lock().wait(longest_wait, sent);
            let table = *self.table.borrow();
            let Some(reply) = self.park(token, &slot, index, wait).await? else { return Ok(()) };
            let is_early = Moment::now().since(sent) < wait;

            if is_early && reply.index == index {
                // A restore wakes each query, which then answers with what it read before it parked. That
                // answer is out of date, so ask again without blocking.
                let Some(fresh) = self.park(token, &slot, NO_INDEX, wait).await? else {
                    self.update_table(|known| known.note_restore(table));
                    return Ok(());
                };
                index = fresh.index.max(1);
            } else {
                index = reply.index.max(1);
            }

            // Any login since the last reply sends the query straight back, so a busy cluster could make it spin.
            early_returns = if is_early { early_returns + 1 } else { 0 };
            if early_returns > 3 {
                early_returns = 2;
                self.pause(&self.poll_pacer).await;
                // A restore during the pause would have made the index too high.
                index = NO_INDEX;
            }
        }
    }

    /// One blocking query. `None` if the token was not found.
    async fn park(
        &self,
        token: &Token,
        slot: &Arc<WatchSlot>,
        index: u64,
        wait: Duration,
    ) -> Result<Option<Reply>, Fault> {
        let (agent, token, slot) = (self.agent.clone(), token.clone(), slot.clone());
        let query = async move {
            let query = [("index", index.to_string()), ("wait", format!("{}s", wait.as_secs()))];
            let timeout = wait + wait / 16 + 10 * SECOND;
            agent.read_token(slot.connection, &token, |to| to.query(&query).timeout(timeout)).await
        };
        let sent = Moment::now();
        let table = *self.table.borrow();
        let result = if self.slots.is_multiplexed() {
            query.await
        } else {
            // Under HTTP/1.1 the query takes up one of Consul's connections until its wait ends. So it runs
            // to that end and keeps the slot, even when nobody waits for it any longer.
            tokio::spawn(query).await.unwrap_or_else(|error| Err(Fault::of_node(error.into())))
        };
        match &result {
            Ok(Some(reply)) => {
                self.cuts.lock().on_reply(Moment::now().since(sent));
                self.observe(table, reply);
            }
            Ok(None) => {}
            Err(_) => self.cuts.lock().on_failure(sent, Moment::now()),
        }
        result
    }

    /// The table's index, or `None` if the token was not found. The caller keeps the pace.
    async fn poll(&self, token: &Token) -> Result<Option<u64>, Fault> {
        let _turn = self.polls.acquire().await;
        let sent = Moment::now();
        let table = *self.table.borrow();
        let result = self.agent.read_token(Connection::Shared, token, |to| to).await;
        self.update_health(sent, result.as_ref().err());
        let Some(reply) = result? else { return Ok(None) };
        self.observe(table, &reply);
        Ok(Some(reply.index))
    }

    fn observe(&self, at_request: TokenTable, reply: &Reply) {
        self.update_table(|known| known.observe(at_request, reply.index));
        if reply.is_http2 {
            self.slots.enable_multiplexing();
        }
    }

    fn update_table(&self, update: impl FnOnce(&mut TokenTable)) {
        self.table.send_if_modified(|table| {
            let before = *table;
            update(table);
            if table.restores != before.restores {
                self.restored.send_replace(());
            }
            *table != before
        });
    }

    /// Takes in the outcome of a request that does not block.
    fn update_health(&self, sent: Moment, fault: Option<&Fault>) {
        let mut failing_since = self.failing_since.lock();
        let known = self.health.borrow().clone();
        let Some(fault) = fault else {
            *failing_since = None;
            if known != Health::Reachable {
                self.health.send_replace(Health::Reachable);
            }
            return;
        };
        let failing_for = Moment::now().since(*failing_since.get_or_insert(sent));
        let is_new_outage = match known {
            Health::Unknown => true,
            Health::Reachable => failing_for >= OUTAGE_AFTER,
            Health::Unreachable(_) => false,
        };
        if is_new_outage {
            self.health.send_replace(Health::Unreachable(fault.clone()));
        }
    }

    /// Before trying again. During an outage only the index poller, or else the probe, keeps calling.
    async fn pause(&self, pacer: &Pacer) {
        sleep(SECOND.mul_f64(0.5 + fastrand::f64())).await;
        let _ = self.health().wait_for(|health| !matches!(health, Health::Unreachable(_))).await;
        pacer.turn().await;
    }
}
