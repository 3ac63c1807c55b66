//! Nomad's own tokens, kept by the relay. The jobs run in Docker, and Nomad has ACLs.

pub mod fixtures;

mod crowd;
mod fidelity;
mod guards;
mod mesh;
mod operations;
mod reach;
mod services;
mod task_tokens;
