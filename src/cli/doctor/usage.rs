//! How a job uses keeper, read from its JSON.

use anyhow::Result;
use serde_json::Value as Json;

use crate::DRIVER;
use crate::cli::typed::as_nomad_sends;
use crate::config::{TaskOptions, Value};
use crate::nomad::{Group, IdentityBlock, Task, Template};
use crate::task_dir::{IdentityNames, TEMPLATE, TOKEN_VARIABLES};

const TOKEN_KEY: &str = "_keeper/token";
/// The template functions that ask Consul with a token.
const LOOKUPS: &str =
    "key keyExists keyOrDefault ls safeLs tree safeTree service services connect node nodes caLeaf caRoots";

/// A task whose token keeper is asked to keep.
pub struct KeptToken<'a> {
    pub task: &'a Task,
    /// `None` for a task on this driver.
    pub companion: Option<&'a Task>,
}

impl<'a> KeptToken<'a> {
    pub fn options(&self) -> &'a Json {
        consul_block(self.companion.unwrap_or(self.task))
    }

    pub fn auth_method(&self) -> Option<&'a str> {
        self.options()["auth_method"].as_str().map(str::trim)
    }

    pub fn identity(&self) -> IdentityNames {
        IdentityNames::named(self.options()["identity"].as_str().map(str::trim))
    }

    pub fn identity_block(&self) -> Option<&'a IdentityBlock> {
        identity_block(self.task, &self.identity())
    }

    /// It is served, and its template restarts it for each new token.
    pub fn is_restarted_by_nomad(&self) -> bool {
        let restarts = companions_template(self.task).is_some_and(Template::restarts_task);
        self.companion.is_some() && restarts && self.options()["endpoint"].is_null()
    }
}

pub fn typed_options(task: &Task) -> Result<TaskOptions> {
    TaskOptions::decode(&as_nomad_sends(&TaskOptions::shape(), &task.config)?)
}

pub fn companions_template(task: &Task) -> Option<&Template> {
    // `${NOMAD_TASK_DIR}/consul.env.tpl` is the same file.
    let name = TEMPLATE.trim_start_matches("local");
    task.templates.iter().find(|template| template.source_path.ends_with(name))
}

/// Whether one of its templates asks Consul for anything but the relay's key.
pub fn looks_up(task: &Task) -> bool {
    let is_lookup = |action: &str| {
        // Every second piece is between quotes.
        let code = action.split(['"', '`']).step_by(2);
        let mut words = code.flat_map(|code| code.split([' ', '\t', '\n', '(', ')', '|', '-']));
        !action.contains(TOKEN_KEY) && words.any(|word| LOOKUPS.split(' ').any(|function| function == word))
    };
    task.templates.iter().flat_map(actions).any(is_lookup)
}

pub fn reads_token_key(task: &Task) -> bool {
    task.templates.iter().flat_map(actions).any(|action| action.contains(TOKEN_KEY))
}

/// Whether its config, variables or templates speak of the token that Nomad puts in the task.
pub fn names_token(task: &Task) -> bool {
    let config = task.config.to_string();
    let templates = task.templates.iter().map(|template| &template.embedded_tmpl);
    let mut texts = templates.chain(task.env.values()).chain([&config]);
    texts.any(|text| TOKEN_VARIABLES.iter().chain(&["consul_token"]).any(|name| text.contains(name)))
}

/// What stands between double braces, but for comments.
fn actions(template: &Template) -> impl Iterator<Item = &str> {
    let actions = template.embedded_tmpl.split("{{").skip(1).filter_map(|rest| rest.split("}}").next());
    actions.filter(|action| !action.contains("/*"))
}

pub fn is_ours(task: &Task) -> bool {
    task.driver == DRIVER
}

pub fn served_by(task: &Task) -> impl Iterator<Item = &str> {
    let names = if is_ours(task) { task.config["serve"].as_array() } else { None };
    names.into_iter().flatten().filter_map(Json::as_str).map(str::trim)
}

pub fn kept_tokens(group: &Group) -> impl Iterator<Item = KeptToken<'_>> {
    group.tasks.iter().filter_map(|task| {
        let companion = group.tasks.iter().find(|other| served_by(other).any(|name| name == task.name));
        let has_identity = identity_block(task, &IdentityNames::named(None)).is_some();
        let is_process = is_ours(task) && served_by(task).next().is_none();
        let asks = is_process && (has_identity || !consul_block(task).is_null());
        (asks || companion.is_some()).then_some(KeptToken { task, companion })
    })
}

/// Without a file, `consul_default` is for Nomad's own login, and may well come from the servers.
fn identity_block<'a>(task: &'a Task, wanted: &IdentityNames) -> Option<&'a IdentityBlock> {
    let mut found =
        wanted.names().iter().filter_map(|name| task.identities.iter().find(|one| one.name == *name));
    found.find(|identity| identity.file || !identity.is_nomads())
}

/// HCL makes a list of a block, and a JSON job need not.
fn consul_block(task: &Task) -> &Json {
    let block = &task.config["consul"];
    block.get(0).unwrap_or(block)
}
