//! The daemon's concurrent work, sorted by what happens to it when the daemon is replaced.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

const BRIEF_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Default)]
pub struct Background {
    stop: CancellationToken,
    /// Work that changes the state directory or a task. It must end before a successor starts.
    exclusive: TaskTracker,
    /// Work that may go on beside a successor, such as a request in flight.
    lingering: TaskTracker,
    /// Lingering work whose outcome belongs in the records, and that is worth a short wait.
    brief: TaskTracker,
}

impl Background {
    /// The work is dropped at [`Self::stop`], and then yields `None`. The successor takes it up from the records.
    pub fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let (stopped, work) = (self.stopped(), Box::pin(work));
        self.exclusive.spawn(async move {
            tokio::select! {
                biased;
                () = stopped => None,
                result = work => Some(result),
            }
        })
    }

    /// Runs file I/O off the runtime's one thread, so that a slow disk delays no other task.
    pub async fn blocking<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        self.exclusive.spawn_blocking(work).await.expect("a panic aborts the process")
    }

    /// The work runs to its end, even after [`Self::stop`].
    pub fn linger<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.lingering.spawn(work)
    }

    /// Counts as lingering work until it is dropped.
    pub fn linger_guard(&self) -> TaskTrackerToken {
        self.lingering.token()
    }

    /// While this lives, [`Self::stop`] waits a moment before it ends anything.
    pub fn brief_work(&self) -> TaskTrackerToken {
        self.brief.token()
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.is_cancelled()
    }

    pub fn stopped(&self) -> impl Future<Output = ()> + Send + use<> {
        self.stop.clone().cancelled_owned()
    }

    /// Ends the exclusive work. Returns `false` if some file I/O still hangs after `timeout`.
    pub async fn stop(&self, timeout: Duration) -> bool {
        self.brief.close();
        let _ = tokio::time::timeout(BRIEF_TIMEOUT, self.brief.wait()).await;
        self.stop.cancel();
        self.exclusive.close();
        tokio::time::timeout(timeout, self.exclusive.wait()).await.is_ok()
    }

    pub async fn finish_lingering(&self, timeout: Duration) {
        self.lingering.close();
        let _ = tokio::time::timeout(timeout, self.lingering.wait()).await;
    }
}
