//! Tracing events as the JSON lines that Nomad's log parser takes. The agent filters them by level.
//!
//! Lines go through a queue, so an agent that is away or does not read them holds nothing up.

use std::fmt::Debug;
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Map, Value};
use tokio::sync::mpsc;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// Well below the 64 KiB past which the parser gives up on a line.
const LONGEST_VALUE: usize = 4000;
const MOST_WAITING: usize = 4096;

pub struct Queue {
    lines: mpsc::Sender<String>,
    dropped: AtomicUsize,
}

struct ToQueue(&'static Queue);

/// The caller takes the lines to the agent.
pub fn init() -> (&'static Queue, mpsc::Receiver<String>) {
    let (lines, receiver) = mpsc::channel(MOST_WAITING);
    let queue = Box::leak(Box::new(Queue { lines, dropped: AtomicUsize::new(0) }));
    // Libraries stay out of it: at trace level they print headers, and with them tokens.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::TRACE);
    let _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(ToQueue(queue)).with(ours),
    );
    std::panic::set_hook(Box::new(|panic| {
        let _ = writeln!(std::io::stderr(), "{}", line(Level::ERROR, panic.to_string(), Map::new()));
        // We are started again, and that is safer than going on with a part missing.
        std::process::abort()
    }));
    (queue, receiver)
}

impl Queue {
    /// Drops the line if the queue is full, and says so once there is room.
    pub fn push(&self, text: String) {
        if self.lines.capacity() > 1 && self.dropped.load(Relaxed) > 0 {
            let message = format!(
                "{} log lines were dropped while the agent did not read",
                self.dropped.swap(0, Relaxed)
            );
            let _ = self.lines.try_send(line(Level::WARN, message, Map::new()));
        }
        if self.lines.try_send(text).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn line(level: Level, message: String, mut fields: Map<String, Value>) -> String {
    fields.insert("@level".into(), level.as_str().to_lowercase().into());
    fields.insert("@timestamp".into(), format!("{:.6}", jiff::Timestamp::now()).into());
    fields.insert("@message".into(), message.into());
    Value::Object(fields).to_string()
}

impl<S: Subscriber> Layer<S> for ToQueue {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let (mut message, mut fields) = (String::new(), Map::new());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let text: String = format!("{value:?}").chars().take(LONGEST_VALUE).collect();
            if field.name() == "message" {
                message = text;
            } else {
                fields.insert(field.name().into(), text.trim_matches('"').into());
            }
        });
        self.0.push(line(*event.metadata().level(), message, fields));
    }
}
