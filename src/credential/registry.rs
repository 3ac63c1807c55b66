//! The credentials of one kind, by the name of their record. Each is listed for as long as its loops run.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::background::Background;

pub struct Registry<T>(Arc<Mutex<HashMap<String, Arc<T>>>>);

impl<T> Default for Registry<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Send + Sync + 'static> Registry<T> {
    /// Lists `entry` until `run` has ended. If the daemon stops first, the entry stays for its last save.
    pub fn keep(
        &self,
        background: &Background,
        name: String,
        entry: Arc<T>,
        run: impl Future<Output = ()> + Send + 'static,
    ) {
        self.0.lock().insert(name.clone(), entry);
        let (entries, run) = (self.0.clone(), Box::pin(run));
        background.spawn(async move {
            run.await;
            entries.lock().remove(&name);
        });
    }

    pub fn get(&self, name: &str) -> Option<Arc<T>> {
        self.0.lock().get(name).cloned()
    }

    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        self.0.lock().values().find(|entry| is_wanted(entry)).cloned()
    }

    pub fn count(&self, is_counted: impl Fn(&T) -> bool) -> usize {
        self.0.lock().values().filter(|entry| is_counted(entry)).count()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.0.lock().values().cloned().collect()
    }
}
