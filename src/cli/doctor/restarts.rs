//! Where a restart for a new token, or keeper's own services, would not do what the job asks of Nomad. A driver is
//! told neither a job's type nor its kill settings, so only `doctor` can see this. Pure.

use std::time::Duration;

use super::setting::Setting;
use super::usage::{KeptToken, kept_tokens, typed_options};
use crate::config::{ChangeMode, Signal, TokenOptions};
use crate::nomad::{Group, Job};

const ADD_TO_CONSUL_BLOCK: &str = "Add to the consul block in its config:";

pub fn find(job: &Job, group: &Group, setting: &Setting) -> Vec<String> {
    let mut problems = Vec::new();
    for token in kept_tokens(group) {
        let is_expiring_batch = job.is_batch() && setting.makes_expiring_tokens(setting.method_of(&token));
        let found = match (token.companion, typed_options(token.task)) {
            (None, Ok(options)) => {
                let options = options.consul.unwrap_or_default();
                let mut found = kill_settings(group, &token, &options);
                found.extend(batch_restart(job, &options).filter(|_| is_expiring_batch));
                found
            }
            (Some(_), _) if is_expiring_batch && token.is_restarted_by_nomad() => vec![
                "is a batch task that begins again each time its token expires. Add to the consul block in the \
                 companion's config:\nendpoint = \"socket\""
                    .into(),
            ],
            _ => Vec::new(),
        };
        problems.extend(found.iter().map(|problem| format!("task {:?} {problem}", token.task.name)));
    }
    problems
}

fn batch_restart(job: &Job, options: &TokenOptions) -> Option<String> {
    let is_spared = options.change_mode.is_none() && job.runs_as_child();
    if options.change_mode() != ChangeMode::Restart || is_spared {
        return None;
    }
    let removal = if options.change_mode.is_some() { "Remove its change_mode. " } else { "" };
    Some(format!(
        "is a batch task that begins again each time its token expires. {removal}{ADD_TO_CONSUL_BLOCK}\nendpoint = \"socket\""
    ))
}

fn kill_settings(group: &Group, token: &KeptToken, options: &TokenOptions) -> Vec<String> {
    let (task, mut problems) = (token.task, Vec::new());
    let shutdown_delay = Duration::from_nanos(task.shutdown_delay.max(group.shutdown_delay));
    if !options.service.is_empty() && shutdown_delay > options.deregister_delay {
        problems.push(format!(
            "has a shutdown_delay, which does not hold for keeper's services. {ADD_TO_CONSUL_BLOCK}\nderegister_delay = \"{}\"",
            seconds(shutdown_delay)
        ));
    }
    if options.change_mode() != ChangeMode::Restart {
        return problems;
    }
    if let Ok(signal) = task.kill_signal.parse::<Signal>()
        && signal != options.kill_signal
    {
        problems.push(format!(
            "would get {} at a restart for a new token, and not its kill_signal. {ADD_TO_CONSUL_BLOCK}\nkill_signal = \"{}\"",
            options.kill_signal.0, signal.0
        ));
    }
    let kill_timeout = Duration::from_nanos(task.kill_timeout);
    if kill_timeout > options.kill_timeout {
        problems.push(format!(
            "would be killed after {} at a restart for a new token, before its kill_timeout. {ADD_TO_CONSUL_BLOCK}\n\
             kill_timeout = \"{}\"",
            seconds(options.kill_timeout),
            seconds(kill_timeout)
        ));
    }
    let has_nomads_services = !task.services.is_empty() || !group.services.is_empty();
    if options.service.is_empty()
        && has_nomads_services
        && !shutdown_delay.is_zero()
        && options.change_mode.is_none()
    {
        problems.push(format!(
            "is restarted for a new token with no shutdown_delay, while Nomad's services stay registered. Name a \
             change_mode, or avoid the restart. {ADD_TO_CONSUL_BLOCK}\nendpoint = \"socket\""
        ));
    }
    problems
}

fn seconds(time: Duration) -> String {
    format!("{}s", time.as_secs_f64())
}
