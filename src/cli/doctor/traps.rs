//! Mistakes in a job that uses keeper, each with the lines to change. Pure.

use super::usage::{KeptToken, companions_template, kept_tokens, served_by};
use crate::nomad::{Group, Job, Task};
use crate::task_dir::{TEMPLATE, TOKEN_VARIABLES};

pub fn find(job: &Job, group: &Group) -> Vec<String> {
    let mut traps = Vec::new();
    let kept: Vec<_> = kept_tokens(group).collect();
    for task in &group.tasks {
        let token = kept.iter().find(|token| token.task.name == task.name);
        let mut of_task = Vec::new();
        if let Some(token) = token {
            of_task.extend(of_identity(token));
            of_task.extend(of_templates(token));
            of_task.extend(of_services(group, token));
            of_task.extend(of_poststop(job, token));
        }
        of_task.extend(of_companion(group, task));
        let is_served = token.is_some_and(|token| token.companion.is_some());
        of_task.extend(of_serving(task, is_served));
        traps.extend(of_task.iter().map(|trap| format!("task {:?} {trap}", task.name)));
    }
    traps
}

fn of_identity(token: &KeptToken) -> Vec<String> {
    let Some(identity) = token.identity_block() else {
        return vec![format!("has no identity to log in with. Add:\n{}", token.identity().block())];
    };
    let block = format!("identity {:?}", identity.name);
    let place = if token.companion.is_some() { "its template" } else { "the consul block in its config" };
    let mut traps = Vec::new();
    if !identity.file {
        traps.push(format!("gets no JWT file. Add to {block}:\nfile = true"));
    }
    if !identity.filepath.is_empty() {
        traps.push(format!(
            "has its JWT where keeper does not look. Remove from {block}:\nfilepath = {:?}",
            identity.filepath
        ));
    }
    if identity.ttl == 0 {
        traps.push(format!("has a JWT that Nomad never renews. Add to {block}:\nttl = \"1h\""));
    }
    if identity.disturbs_task() {
        traps.push(format!(
            "is disturbed at each JWT renewal, though its token stays the same. Move this, and any change_signal, \
             from {block} to {place}:\nchange_mode = {:?}",
            identity.change_mode
        ));
    }
    traps
}

fn of_templates(token: &KeptToken) -> Vec<String> {
    let renders_nomads_token = |text: &str| {
        let text: String = text.split_whitespace().collect::<String>().replace('`', "\"");
        TOKEN_VARIABLES.iter().any(|name| text.contains(&format!("env\"{name}\"")))
    };
    let templates =
        token.task.templates.iter().filter(|template| renders_nomads_token(&template.embedded_tmpl));
    let owner = if token.companion.is_some() { "the companion's" } else { "its" };
    let trap = |destination: &str| {
        let is_free = destination.starts_with("secrets/") && !destination.contains("consul");
        let destination = if is_free { destination } else { "secrets/app.env" };
        format!(
            "has a template that renders Nomad's token with `env`, and that token is not kept alive. Replace it with this, \
             in {owner} consul block:\nfile {{\n  destination = {destination:?}\n  data        = \"... {{{{token}}}} ...\"\n}}"
        )
    };
    templates.map(|template| trap(&template.dest_path)).collect()
}

fn of_services(group: &Group, token: &KeptToken) -> Option<String> {
    let is_unchecked = group.all_services().all(|service| service.checks.is_empty());
    let trap = "has keeper services, but no check that a deployment can see, so a broken release would count as healthy. \
        Add to the task:\nservice {\n  provider = \"nomad\"\n  port     = \"http\"\n  check {\n    type     = \"tcp\"\n    \
        interval = \"10s\"\n    timeout  = \"2s\"\n  }\n}";
    let has_keeper_services = !token.options()["service"].is_null();
    if has_keeper_services && is_unchecked { Some(trap.into()) } else { None }
}

/// A batch job ends by itself, and its poststop task then has a JWT.
fn of_poststop(job: &Job, token: &KeptToken) -> Option<String> {
    if token.companion.is_some() || token.task.lifecycle.hook != "poststop" || job.is_batch() {
        return None;
    }
    Some(
        "is a poststop task, and after `nomad job stop` Nomad gives it no JWT. Remove its identity and the consul \
         block in its config, and give it a template on the relay's key _keeper/token"
            .into(),
    )
}

fn of_companion(group: &Group, task: &Task) -> Vec<String> {
    let unknown = served_by(task).filter(|name| group.tasks.iter().all(|other| other.name != *name));
    let mut traps: Vec<_> = unknown
        .map(|name| format!("serves {name:?}, which is no task of its group. Correct the name"))
        .collect();
    let is_companion = served_by(task).next().is_some();
    let is_prestart_sidecar = task.lifecycle.hook == "prestart" && task.lifecycle.sidecar;
    if is_companion && !is_prestart_sidecar {
        traps.push("must start first and keep running. Add:\nlifecycle {\n  hook    = \"prestart\"\n  sidecar = true\n}".into());
    }
    traps
}

fn of_serving(task: &Task, is_served: bool) -> Vec<String> {
    let has_template = companions_template(task).is_some();
    let hook = task.lifecycle.hook.as_str();
    let mut traps = Vec::new();
    if is_served && !has_template {
        traps.push(format!(
            "would start before it has its token, and hear of no new one. Add:\ntemplate {{\n  source      = {TEMPLATE:?}\n  \
             destination = \"secrets/consul.env\"\n  env         = true\n}}"
        ));
    }
    if !is_served && has_template {
        traps.push(format!(
            "has keeper's template, but no companion serves it. Add to one:\nserve = [{:?}]",
            task.name
        ));
    }
    if is_served && matches!(hook, "prestart" | "poststop") {
        let other_way = if hook == "prestart" { ", or run it on the keeper driver" } else { "" };
        traps.push(format!(
            "is a {hook} task, which a companion cannot serve. Take it out of serve. Give it a template on the relay's \
             key _keeper/token{other_way}"
        ));
    }
    traps
}
