//! The consumer that holds a served task back until its token is written.

use std::convert::Infallible;
use std::time::Duration;

use tracing::warn;

use super::files::Files;
use crate::credential::Credential;
use crate::task_dir::Gate;

/// Nomad may have followed the gate's link just before it opened, and reach the FIFO only later.
const ADMIT_AGAIN_AFTER: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_millis(500), Duration::from_secs(5)];

/// Its state is the gate itself, on disk. When the credential closes, the caller turns a reader away.
pub async fn run_gate(credential: &Credential, files: &Files, gate: Gate<'_>) -> Infallible {
    credential.until_some(|| files.delivered(credential)).await;
    while let Err(error) = gate.open() {
        warn!(task = gate.0.task, "cannot let the task start: {error:#}");
        tokio::time::sleep(Duration::from_secs(5)).await;
    }
    for pause in ADMIT_AGAIN_AFTER {
        tokio::time::sleep(pause).await;
        gate.admit();
    }
    std::future::pending().await
}
