//! Giving way to a new binary. When a plugin exits, Nomad starts whatever file is at its path and asks
//! it to recover each task, once. So the new file is tried out first.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{BINARY, Plugin, base};
use crate::task::{self, Node};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const TRIAL_TIMEOUT: Duration = Duration::from_secs(20);
/// A login may take this long while Consul has no leader.
const ACTIVITY_PATIENCE: Duration = Duration::from_secs(15);

/// Counts the calls that an upgrade must not cut short. They are never held back for one, since Nomad
/// kills a task whose signal fails.
#[derive(Default)]
pub(super) struct Calls(watch::Sender<usize>);

pub(super) struct Call(watch::Sender<usize>);

impl Calls {
    pub fn begin(&self) -> Call {
        self.0.send_modify(|count| *count += 1);
        Call(self.0.clone())
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// What one release asks of the next, as JSON on the standard input of its `check` command.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub state_dir: PathBuf,
    /// The plugin's config, as Nomad encoded it.
    pub config: Vec<u8>,
}

impl Trial {
    pub(super) fn of(plugin: &Plugin, node: &Node) -> Self {
        let config = plugin.setup.get().map(|setup| setup.encoded.clone()).unwrap_or_default();
        Self { state_dir: node.state_dir.clone(), config }
    }

    pub fn pass(&self) -> Result<()> {
        base::validate(&self.config).context("it does not take the plugin's present config")?;
        task::check_state(&self.state_dir)
    }
}

/// Returns the version of the file at `path`, if it is whole, runs and passes the trial.
pub async fn vet(path: &Path, trial: &Trial) -> Result<String> {
    ensure!(is_whole_program(path)?, "it is cut short, or is not a 64-bit Linux program");
    let mut check = Command::new(path);
    check.arg("check").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let mut child = check.spawn().context("it does not run")?;
    let run = async {
        // A foreign program need not read it.
        let _ = child.stdin.take().context("no stdin")?.write_all(&serde_json::to_vec(trial)?).await;
        anyhow::Ok(child.wait_with_output().await?)
    };
    let output = timeout(TRIAL_TIMEOUT, run).await.context("it does not answer")??;
    let (answer, complaint) =
        (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
    let version = answer
        .lines()
        .next()
        .and_then(|line| line.strip_prefix(BINARY))
        .with_context(|| format!("it is not {BINARY}"))?;
    ensure!(output.status.success(), "its check failed: {:.500}", complaint.trim());
    Ok(version.trim().to_owned())
}

/// A file that lacks only its end may well run, until it touches a missing page. An ELF file ends
/// with its table of sections.
fn is_whole_program(path: &Path) -> Result<bool> {
    let (mut file, mut header) = (File::open(path).context("it cannot be read")?, [0; 64]);
    let has_header = file.read_exact(&mut header).is_ok() && header.starts_with(b"\x7fELF\x02\x01");
    let field = |at: usize, length| {
        header[at..at + length].iter().rev().fold(0, |value, byte| value << 8 | u64::from(*byte))
    };
    let (table, entry_size, entries) = (field(0x28, 8), field(0x3a, 2), field(0x3c, 2));
    Ok(has_header && table.saturating_add(entry_size * entries) <= file.metadata()?.len())
}

pub(super) async fn watch(plugin: &Plugin, node: &Node) {
    // The path that Nomad knows, which may be a link.
    let Some(path) = std::env::args_os().next().map(PathBuf::from) else { return };
    let trial = Trial::of(plugin, node);
    let stamp = |path: &Path| {
        fs::metadata(path).ok().map(|file| ((file.dev(), file.ino()), file.ctime(), file.ctime_nsec()))
    };
    let running = stamp(Path::new("/proc/self/exe")).map(|(inode, ..)| inode);
    let (mut last_seen, mut refused) = (None, None);
    loop {
        sleep(POLL_INTERVAL).await;
        let present = stamp(&path);
        let is_settled = std::mem::replace(&mut last_seen, present) == present;
        if present.map(|(inode, ..)| inode) == running {
            plugin.upgrade_refused.send_replace(None);
            continue;
        }
        // With the agent away nobody would start our successor, and no token would be kept. An agent that
        // is still restoring would lose the tasks whose one recovery we cut short.
        let is_expected = || plugin.agents.load(Relaxed) > 0 && (plugin.events.are_heard() || node.is_idle());
        if !is_settled || refused == Some(present) || !is_expected() {
            continue;
        }
        match vet(&path, &trial).await {
            Ok(version) => {
                info!(
                    from = plugin.version,
                    to = version,
                    "upgrading once the calls in flight have finished"
                );
                give_way(plugin, node, || stamp(&path) == present && is_expected()).await;
            }
            Err(error) => {
                let reason = format!(
                    "not upgrading to {path:?}: {error:#}. Put a whole {BINARY} there before the agent next starts it"
                );
                warn!("{reason}");
                plugin.upgrade_refused.send_replace(Some(reason));
                refused = Some(present);
            }
        }
    }
}

/// Exits between calls, unless that ceases to be wanted.
async fn give_way(plugin: &Plugin, node: &Node, is_wanted: impl Fn() -> bool) {
    let (mut calls, mut patient_since) = (plugin.calls.0.subscribe(), Instant::now());
    while is_wanted() {
        // To queue for the lock holds up all work on tokens, so we first wait for it to be free.
        let is_idle = node.shared().activity.try_write().is_ok();
        if (is_idle || patient_since.elapsed() > ACTIVITY_PATIENCE) && *calls.borrow_and_update() == 0 {
            tokio::select! {
                biased;
                _ = calls.changed() => patient_since = Instant::now(),
                () = plugin.exit_when_quiet(ACTIVITY_PATIENCE, &is_wanted) => {}
            }
        }
        sleep(Duration::from_millis(5)).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_of_a_released_plugin_is_passed() {
        for sample in crate::formats::samples("trial") {
            let trial: Trial = serde_json::from_value(sample).unwrap();
            Trial { state_dir: tempfile::tempdir().unwrap().path().into(), ..trial }.pass().unwrap();
        }
    }
}
