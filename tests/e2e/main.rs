//! The plugin under real Nomad, Consul and Docker. Each test has a cluster of its own, in namespaces
//! of its own, so it needs root. `scripts/test` installs the peers.

#[macro_use]
mod support;

mod companion;
mod daemon;
mod data;
mod defaults;
mod delivery;
mod doctor;
mod endpoint;
mod examples;
mod faults;
mod fleet;
mod install;
mod like_exec;
mod limits;
mod links;
mod logs;
mod mesh;
mod operations;
mod reach;
mod recovery;
mod relay;
mod sandbox;
mod services;
mod soak;
mod state_dir;
mod supervisor;
mod task_root;
mod tokens;
mod upgrades;
mod watches;
mod with_cgroup_v2;
