//! Tracing events as the JSON lines that Nomad's log parser takes. The agent filters them by level.

use std::fmt::Debug;
use std::io::Write;

use serde_json::{Map, Value};
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

/// Well below the 64 KiB past which the parser gives up on a line.
const LONGEST_VALUE: usize = 4000;

struct ToAgent;

pub fn init() {
    // Libraries stay out of it: at trace level they print headers, and with them tokens.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), Level::TRACE);
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ToAgent).with(ours));
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        // Nomad starts us again, and that is safer than going on with a part missing.
        std::process::abort()
    }));
}

impl<S: Subscriber> Layer<S> for ToAgent {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut line = Map::new();
        line.insert("@level".into(), event.metadata().level().as_str().to_lowercase().into());
        line.insert("@timestamp".into(), format!("{:.6}", jiff::Timestamp::now()).into());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let text = format!("{value:?}");
            let (key, text) = if field.name() == "message" {
                ("@message", &*text)
            } else {
                (field.name(), text.trim_matches('"'))
            };
            line.insert(key.into(), text.chars().take(LONGEST_VALUE).collect::<String>().into());
        });
        // After the agent is killed this pipe stays broken, and we go on.
        let _ = std::io::stderr().write_all(format!("{}\n", Value::Object(line)).as_bytes());
    }
}
