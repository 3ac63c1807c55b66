//! Trying out a binary before it takes over.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

use crate::config::{self, PluginOptions};
use crate::http::Target;
use crate::state::{RELAY_GRPC_SOCKET, RELAY_HTTP_SOCKET};
use crate::{BINARY, consul, state};

const TRIAL_TIMEOUT: Duration = Duration::from_secs(20);
const LONGEST_SOCKET_PATH: usize = 107;

/// What one release asks of the next, as JSON on the standard input of its `check` command.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    pub state_dir: PathBuf,
    /// The plugin's config, as Nomad encoded it.
    pub config: Vec<u8>,
}

pub fn parse_options(encoded: &[u8]) -> Result<PluginOptions> {
    let options: PluginOptions = config::decode(encoded)?;
    check_options(&options)?;
    Ok(options)
}

/// The rules that span several options.
pub fn check_options(options: &PluginOptions) -> Result<()> {
    let consul = consul::Settings::resolve(&options.consul, crate::env::variable)?;
    if options.relay {
        check_relay(&options.state_dir(), &consul)?;
    }
    Ok(())
}

fn check_relay(state_dir: &Path, consul: &consul::Settings) -> Result<()> {
    let sockets = [RELAY_HTTP_SOCKET, RELAY_GRPC_SOCKET].map(|name| state_dir.join(name));
    let path = &sockets[0];
    ensure!(
        path.as_os_str().len() <= LONGEST_SOCKET_PATH,
        "{path:?} is too long for a socket; choose a shorter state_dir"
    );
    let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
    for address in [&consul.local, &consul.grpc].into_iter().chain(&consul.primary) {
        if let Target::Unix(target) = address.target() {
            ensure!(
                sockets.iter().all(|socket| real(socket) != real(&target)),
                "consul: {} leads back to the relay. That address belongs in Nomad's own consul block; in the \
                 plugin's, set the Consul agent's",
                address.text
            );
        }
    }
    Ok(())
}

impl Trial {
    /// Does what a daemon's start does, but takes no lock and changes no record.
    pub fn pass(&self) -> Result<()> {
        parse_options(&self.config).context("it does not take the plugin's present config")?;
        if self.state_dir.exists() {
            state::load(&self.state_dir)?.require_all_readable()?;
            state::try_write(&self.state_dir)?;
        }
        Ok(())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_trial_of_a_released_plugin_is_passed() {
        for sample in crate::formats::samples(1, "trial") {
            let trial: Trial = serde_json::from_value(sample).unwrap();
            Trial { state_dir: tempfile::tempdir().unwrap().path().into(), ..trial }.pass().unwrap();
        }
    }

    #[test]
    fn a_record_that_this_release_cannot_open_fails_the_trial() {
        let dir = tempfile::tempdir().unwrap();
        let trial = Trial { state_dir: dir.path().into(), config: Vec::new() };
        std::fs::create_dir(dir.path().join("tokens")).unwrap();
        let with = |record: &str| {
            std::fs::write(dir.path().join("tokens/a.json"), record).unwrap();
            trial.pass().map_err(|error| error.to_string())
        };
        assert!(with(r#"{"format":1,"record":{}}"#).unwrap_err().contains("a.json\" is damaged"));
        assert_eq!(with(r#"{"format":1,"#), Ok(()), "no release can read this one, so it blocks none");
    }
}
