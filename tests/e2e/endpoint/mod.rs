//! The endpoint: a task's own way to Consul, on which its tokens change unseen.

mod fixtures;
mod probe;

mod access;
mod lifecycle;
mod limits;
mod programs;
mod restarts;
mod tls;
