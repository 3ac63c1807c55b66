//! `validate`: the plugin's options, checked before an agent restart. One wrong option stops the agent.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value as Json;

use super::output::{plain, print};
use super::typed::as_nomad_sends;
use crate::BINARY;
use crate::config::{PluginOptions, Value};
use crate::consul::Settings;
use crate::daemon::check_options;

pub fn validate(paths: &[PathBuf]) -> Result<()> {
    let mut has_found = false;
    for file in files_in(paths)? {
        let text = fs::read_to_string(&file).with_context(|| format!("cannot read {file:?}"))?;
        // Nomad takes some syntax that our parser does not, so other files are not parsed at all.
        if !text.contains(&format!("\"{BINARY}\"")) {
            continue;
        }
        for config in configs(&parse(&file, &text)?) {
            check(config).with_context(|| format!("{file:?}"))?;
            print(plain(&format!("{}: the plugin takes these options", file.display())));
            has_found = true;
        }
    }
    ensure!(has_found, "these files have no plugin \"{BINARY}\" block; name the agent's -config paths");
    Ok(())
}

/// Of a directory, the files that Nomad reads.
fn files_in(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in paths {
        if !path.is_dir() {
            files.push(path.clone());
            continue;
        }
        for entry in fs::read_dir(path).with_context(|| format!("cannot read {path:?}"))? {
            let file = entry?.path();
            if file.extension().is_some_and(|end| end == "hcl" || end == "json") {
                files.push(file);
            }
        }
    }
    files.sort();
    Ok(files)
}

fn parse(file: &Path, text: &str) -> Result<Json> {
    let parsed: Result<Json> = if file.extension().is_some_and(|end| end == "json") {
        serde_json::from_str(text).map_err(Into::into)
    } else {
        hcl::from_str(text).map_err(Into::into)
    };
    parsed.with_context(|| {
        format!("cannot parse {file:?}. If `nomad config validate` takes it, give the plugin's block a file of its own")
    })
}

/// The `config` of each of our `plugin` blocks. At each level there may be one block or a list.
fn configs(agent: &Json) -> Vec<&Json> {
    fn each(blocks: &Json) -> &[Json] {
        blocks.as_array().map_or(std::slice::from_ref(blocks), Vec::as_slice)
    }
    let ours = each(&agent["plugin"]).iter().filter_map(|plugin| plugin.get(BINARY)).flat_map(each);
    ours.map(|block| &block["config"]).collect()
}

fn check(config: &Json) -> Result<()> {
    let options = PluginOptions::decode(&as_nomad_sends(&PluginOptions::shape(), config)?)?;
    check_options(&options)?;
    // The agent would start without its certificates, but no task would get a token.
    let consul = Settings::resolve(&options.consul, crate::env::variable)?;
    for address in [&consul.local, &consul.grpc].into_iter().chain(&consul.primary) {
        address.read_pem().context("consul")?;
    }
    Ok(())
}
