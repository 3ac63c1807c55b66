//! Telling the supervisors when the host's `resolv.conf` or `hosts` changes. If each looked for itself, a node
//! would wake for every idle task. We poll, as those files are often links into directories that come and go.

use std::sync::Arc;
use std::time::Duration;

use super::supervisor_client::SupervisorClient;
use crate::background::Background;
use crate::sandbox::host_file_stamps;
use crate::supervisor::Request;

const INTERVAL: Duration = Duration::from_secs(2);

/// Passes on each change from now until the daemon stops.
pub fn watch_host_files(
    background: &Background,
    supervisors: impl Fn() -> Vec<Arc<SupervisorClient>> + Send + 'static,
) {
    let mut known = host_file_stamps();
    background.spawn(async move {
        loop {
            tokio::time::sleep(INTERVAL).await;
            let present = host_file_stamps();
            if present != known && tell_all(supervisors()).await {
                known = present;
            }
        }
    });
}

/// Returns false if some could not be reached. It waits for no answer, so one that hangs holds up no other.
async fn tell_all(supervisors: Vec<Arc<SupervisorClient>>) -> bool {
    let mut has_told_all = true;
    for supervisor in supervisors {
        has_told_all &= supervisor.send(&Request::RefreshHostFiles).is_ok();
        // There may be thousands, and a token must not wait for them all.
        tokio::task::yield_now().await;
    }
    has_told_all
}
