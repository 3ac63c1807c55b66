//! The options of the plugin and of a task. Each is declared once, and its schema, its decoding
//! and its line in the reference all follow from that declaration. Nothing here does I/O.

mod plugin;
mod schema;
mod task;
mod values;

pub use plugin::{ConsulOptions, LogCollection, PluginOptions, default_state_dir};
pub use schema::{Field, Shape, Value, decode};
pub use task::{
    ChangeMode, CheckKind, CheckOptions, LogOptions, Role, ScriptOptions, ServiceOptions, TaskOptions,
    TokenOptions,
};
pub use values::{Access, Capability, Endpoint, Name, Signal, Unveil};
