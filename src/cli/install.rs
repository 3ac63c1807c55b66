//! `install`: the plugin's own trial of a new binary, then one rename.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::output::print;
use crate::BINARY;
use crate::daemon::{self, Trial};

pub async fn install(plugin_dir: &Path, state_dir: PathBuf) -> Result<()> {
    // An agent that starts meanwhile runs every program in plugin_dir, but looks into no directory there.
    // So the draft waits in a directory.
    let staging = std::path::absolute(plugin_dir)?.join(format!(".{BINARY}-{}", std::process::id()));
    fs::create_dir_all(&staging)
        .with_context(|| format!("cannot write to {plugin_dir:?}; run this as its owner"))?;
    let draft = staging.join(BINARY);
    let target = plugin_dir.join(BINARY);
    let is_upgrade = target.exists();
    let installed = async {
        fs::copy("/proc/self/exe", &draft)?;
        fs::set_permissions(&draft, Permissions::from_mode(0o755))?;
        File::open(&draft)?.sync_all()?;
        let trial = daemon::ask_trial(&state_dir).await.unwrap_or(Trial { state_dir, config: Vec::new() });
        let version = daemon::vet(&draft, &trial).await?;
        fs::rename(&draft, &target)?;
        File::open(plugin_dir)?.sync_all()?;
        anyhow::Ok(version)
    };
    let version = installed.await;
    let _ = fs::remove_dir_all(&staging);
    print(format!("Installed {} as {}", version.context("nothing was installed")?, target.display()));
    if is_upgrade {
        print("While the agent runs, it takes over within seconds. `status` shows the version that runs.");
    } else {
        print(format!("Add plugin \"{BINARY}\" {{}} to the agent's configuration, and restart the agent."));
    }
    Ok(())
}
