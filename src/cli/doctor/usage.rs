//! How a job uses keeper, read from its JSON.

use serde_json::Value as Json;

use crate::DRIVER;
use crate::nomad::{Group, Task};
use crate::task_dir::IdentityNames;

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
        let has_identity =
            task.identities.iter().any(|one| IdentityNames::named(None).names().contains(&one.name));
        let is_process = is_ours(task) && served_by(task).next().is_none();
        let asks = is_process && (has_identity || !consul_block(task).is_null());
        (asks || companion.is_some()).then_some(KeptToken { task, companion })
    })
}

/// HCL makes a list of a block, and a JSON job need not.
fn consul_block(task: &Task) -> &Json {
    let block = &task.config["consul"];
    block.get(0).unwrap_or(block)
}
