//! Nomad's, go-plugin's and our own messages and services, generated from `proto/`.
#![allow(clippy::all, reason = "generated")]

include!(concat!(env!("OUT_DIR"), "/wire.rs"));

pub use hashicorp::nomad::plugins::shared::{hclspec, structs};
pub use hashicorp::nomad::plugins::{base::proto as base, drivers::proto as driver};
