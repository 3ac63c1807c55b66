//! The tasks that may use an endpoint, by their keys.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use rustix::rand::{GetRandomFlags, getrandom};
use tokio::sync::Semaphore;

use super::budget::InFlight;
use crate::proxy::registrations::Registrant;
use crate::secret::Secret;

/// For the bodies of one task's requests in flight.
const BODY_MEMORY: usize = 16 << 20;

/// A task that has an endpoint.
pub trait EndpointTask: Registrant {
    /// Its allocation has most likely ended, so the next one may have its address.
    fn is_leaving(&self) -> bool;
}

pub struct Caller {
    pub key: Secret,
    pub task: Arc<dyn EndpointTask>,
    pub in_flight: InFlight,
    pub body_memory: Arc<Semaphore>,
}

#[derive(Default)]
pub struct Callers(Mutex<HashMap<String, Arc<Caller>>>);

impl Callers {
    pub fn add(&self, key: &Secret, task: Arc<dyn EndpointTask>) {
        let body_memory = Arc::new(Semaphore::new(BODY_MEMORY));
        let caller = Caller { key: key.clone(), task, in_flight: InFlight::default(), body_memory };
        self.0.lock().insert(key.expose().to_owned(), Arc::new(caller));
    }

    pub fn remove(&self, key: &Secret) {
        self.0.lock().remove(key.expose());
    }

    pub fn find(&self, key: &str) -> Option<Arc<Caller>> {
        self.0.lock().get(key).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Caller>> {
        self.0.lock().values().cloned().collect()
    }
}

/// In the shape of a Consul token, since some programs check that.
pub fn new_key() -> Result<Secret> {
    let mut random = [0; 16];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let hex = format!("{:032x}", u128::from_be_bytes(random));
    Ok(Secret::new([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-")))
}
