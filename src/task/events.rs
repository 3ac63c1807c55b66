//! Messages for `nomad alloc status`. They wait here while the agent is away.

use std::time::SystemTime;

use tokio::sync::{Mutex, mpsc, watch};
use tracing::info;

const MOST_WAITING: usize = 4096;

pub struct Event {
    pub alloc_id: String,
    pub task: String,
    pub time: SystemTime,
    pub message: String,
}

pub struct Events {
    sender: mpsc::Sender<Event>,
    receiver: Mutex<mpsc::Receiver<Event>>,
    is_agent_ready: watch::Sender<bool>,
}

impl Default for Events {
    fn default() -> Self {
        let (sender, receiver) = mpsc::channel(MOST_WAITING);
        Self { sender, receiver: receiver.into(), is_agent_ready: watch::Sender::new(false) }
    }
}

impl Events {
    pub fn emit(&self, alloc_id: &str, task: &str, message: impl Into<String>) {
        let message = message.into();
        info!(alloc_id, task, "{message}");
        let _ = self.sender.try_send(Event {
            alloc_id: alloc_id.into(),
            task: task.into(),
            time: SystemTime::now(),
            message,
        });
    }

    /// Whether an agent is there and has restored its allocations. Until it has, it drops their events.
    pub fn is_agent_ready(&self) -> bool {
        *self.is_agent_ready.borrow()
    }

    pub fn set_agent_ready(&self, is_ready: bool) {
        self.is_agent_ready.send_replace(is_ready);
    }

    pub async fn next(&self) -> Event {
        let _ = self.is_agent_ready.subscribe().wait_for(|is_ready| *is_ready).await;
        self.receiver.lock().await.recv().await.expect("we hold a sender")
    }
}
