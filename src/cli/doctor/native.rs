//! What goes wrong with the tokens that Nomad itself gets, with and without the relay. Pure.

use std::time::Duration;

use super::setting::{Setting, Version};
use super::usage::{kept_tokens, looks_up, names_token, reads_token_key};
use crate::DRIVER;
use crate::credential::SHORT_JWT_LIFE;
use crate::nomad::{Group, IdentityBlock, Service, Task};

const OWN_TOKENS_SINCE: Version = [1, 8, 0];
const SAFE_DEREGISTRATION_SINCE: Version = [1, 9, 1];

/// The tasks and services that Nomad logs in for.
struct Logins<'a> {
    tasks: Vec<&'a Task>,
    /// Those of `tasks` whose token keeper does not keep itself.
    unkept: Vec<&'a Task>,
    services: Vec<&'a Service>,
}

/// The group must be as the servers store it, with all its identities.
pub fn find(group: &Group, setting: &Setting) -> Vec<String> {
    let kept = Vec::from_iter(kept_tokens(group).map(|token| &token.task.name));
    let tasks = Vec::from_iter(group.tasks.iter().filter(|task| task.nomads_identity().is_some()));
    let logins = Logins {
        unkept: tasks.iter().copied().filter(|task| !kept.contains(&&task.name)).collect(),
        services: group.all_services().filter(|one| one.is_in_consul() && one.identity.is_some()).collect(),
        tasks,
    };
    let mut problems = anywhere(group, &logins, setting);
    match setting.uses_relay {
        Some(true) => problems.extend(with_relay(&logins, setting)),
        Some(false) => problems.extend(without_relay(group, &logins, setting)),
        None => {}
    }
    problems
}

fn anywhere(group: &Group, Logins { tasks, unkept, services }: &Logins, setting: &Setting) -> Vec<String> {
    let uses_relay = setting.uses_relay == Some(true);
    let mut problems = Vec::new();
    if tasks.len() > 1 && setting.predates(OWN_TOKENS_SINCE) {
        let names = Vec::from_iter(tasks.iter().map(|task| &task.name));
        let fault = format!("Nomad before 1.8.0 gives all of {names:?} the token of one of them");
        if let Some(task) = tasks.iter().find(|task| looks_up(task)) {
            problems.push(format!(
                "{fault}, so the lookups of task {:?} may use a sibling's, also with a companion. Upgrade Nomad, or give \
                 that task a group of its own",
                task.name
            ));
        } else if !unkept.is_empty() {
            problems.push(format!("{fault}. Upgrade Nomad, or serve them with a keeper companion"));
        }
    }
    for task in unkept {
        if let Some(identity) = task.nomads_identity().filter(|one| one.ttl > 0 && one.disturbs_task()) {
            problems.push(format!(
                "task {:?} gets a {} at each JWT renewal, though Nomad never gives it another Consul token, even for a \
                 dead one. Remove the identity's change_mode, and {}",
                task.name,
                identity.change_mode,
                if uses_relay { "read the key _keeper/token in a template" } else { "serve the task with a keeper companion" }
            ));
        }
    }
    for service in group.all_services() {
        if setting.client_lacks_token && has_proxy_of_nomads(service) {
            problems.push(format!(
                "the proxy of service {:?} would start with an empty x-consul-token, as the Nomad client has no Consul token. \
                 Set consul.token in the client's configuration{}",
                service.name,
                if uses_relay { " to \"keeper\", which the relay removes" } else { ", or run the sidecar_task on the keeper driver" }
            ));
        }
    }
    if setting.nomads_logins_fail && (!tasks.is_empty() || !services.is_empty()) {
        problems.push(
            "Nomad's own login fails with a 500 in this datacenter, before any driver is called. Set \
             acl.enable_token_replication and a replication token on its Consul servers, or use keeper's relay \
             with the plugin's `primary` option"
                .into(),
        );
    }
    if !uses_relay && setting.uses_relay.is_some() {
        for task in group.tasks.iter().filter(|task| reads_token_key(task)) {
            problems.push(format!(
                "task {:?} waits for the key _keeper/token, which only the relay has. Turn it on",
                task.name
            ));
        }
    }
    if uses_relay {
        for task in
            group.tasks.iter().filter(|task| reads_token_key(task) && task.nomads_identity().is_none())
        {
            problems.push(format!(
                "task {:?} reads _keeper/token, but Nomad does not log in for it. If the servers have a task_identity, \
                 add to the task, outside its config:\nconsul {{}}",
                task.name
            ));
        }
    }
    problems
}

fn without_relay(group: &Group, Logins { tasks, services, .. }: &Logins, setting: &Setting) -> Vec<String> {
    let mut problems = Vec::new();
    for task in tasks.iter().filter(|task| looks_up(task)) {
        problems.push(format!(
            "task {:?} has a template whose lookups use Nomad's token. If that is deleted, Nomad kills the task after \
             5 minutes. Turn on keeper's relay",
            task.name
        ));
    }
    for token in kept_tokens(group).filter(|token| token.is_restarted_by_nomad()) {
        if let Some(service) =
            token.task.services.iter().find(|one| one.is_in_consul() && one.identity.is_some())
        {
            problems.push(format!(
                "task {:?} is restarted for a new token, and Nomad cannot register its service {:?} again if its own token \
                 was deleted too. Turn on keeper's relay, or move the service to the group",
                token.task.name, service.name
            ));
        }
    }
    if let Some(service) = services.first()
        && setting.predates(SAFE_DEREGISTRATION_SINCE)
    {
        problems.push(format!(
            "Nomad before 1.9.1 deregisters service {:?} with a token that may be gone by then, which leaves it in the \
             catalog and blocks the node's other services. Turn on keeper's relay",
            service.name
        ));
    }
    let methods = [(setting.task_method, !tasks.is_empty()), (setting.service_method, !services.is_empty())];
    if let Some((Some(method), _)) =
        methods.iter().find(|(method, is_used)| *is_used && setting.makes_expiring_tokens(*method))
    {
        problems.push(format!(
            "auth method {method:?} has a MaxTokenTTL, but Nomad logs in to it and never renews its tokens. Remove it there, \
             or turn on keeper's relay"
        ));
    }
    problems
}

fn with_relay(Logins { tasks, unkept, .. }: &Logins, setting: &Setting) -> Vec<String> {
    let mut problems = Vec::new();
    for task in tasks {
        if task
            .nomads_identity()
            .is_some_and(|one| (one.file || one.env) && Duration::from_nanos(one.ttl) >= SHORT_JWT_LIFE)
        {
            problems.push(format!(
                "task {:?} can read a JWT that logs in to Consul for a month or more, even after the task has ended. Remove \
                 file and env from identity \"consul_default\"",
                task.name
            ));
        }
    }
    if setting.makes_expiring_tokens(setting.task_method) {
        for task in unkept.iter().filter(|task| uses_nomads_token(task)) {
            problems.push(format!(
                "task {:?} takes Nomad's first token straight to Consul, and that one expires. Use CONSUL_HTTP_TOKEN from \
                 this, added to the task:\ntemplate {{\n  data        = \"CONSUL_HTTP_TOKEN={{{{ key \\\"_keeper/token\\\" }}}}\"\n  \
                 destination = \"secrets/consul.env\"\n  env         = true\n}}",
                task.name
            ));
        }
    }
    problems
}

/// With no template, a `consul` block of its own can be only for the program.
fn uses_nomads_token(task: &Task) -> bool {
    !reads_token_key(task) && (names_token(task) || (task.consul.is_some() && task.templates.is_empty()))
}

/// What the relay cannot keep, whether or not it is on yet.
pub fn obstacles_to_relay(group: &Group) -> Vec<String> {
    let mut problems = Vec::new();
    let is_short = |identity: &IdentityBlock| Duration::from_nanos(identity.ttl) < SHORT_JWT_LIFE;
    let of_tasks = group.tasks.iter().filter_map(Task::nomads_identity);
    let of_services =
        group.all_services().filter(|one| one.is_in_consul()).filter_map(|one| one.identity.as_ref());
    if of_tasks.chain(of_services).any(is_short) {
        problems.push(
            "its JWTs last under 30 days, after which the relay can replace no token. Set this in its own identities for \
             Nomad's logins, or in the servers', and run it again:\nttl = \"8760h\""
                .into(),
        );
    }
    for service in group.all_services().filter(|_| !group.has_own_network()) {
        if has_proxy_of_nomads(service) {
            problems.push(format!(
                "the proxy of service {:?} is in host mode, where the relay does not reach it. Use mode = \"bridge\"",
                service.name
            ));
        }
        let may_be_native = |task: &&Task| {
            service.connect["Native"] == true && [&*task.name, ""].contains(&&*service.task_name)
        };
        if let Some(task) =
            group.tasks.iter().filter(may_be_native).find(|task| !task.env.contains_key("CONSUL_HTTP_ADDR"))
        {
            problems.push(format!(
                "task {:?} is Connect-native in host mode, so Nomad gives it the relay's socket, which it cannot open. Add \
                 the Consul agent's address to the task:\nenv {{\n  CONSUL_HTTP_ADDR = \"127.0.0.1:8500\"\n}}",
                task.name
            ));
        }
    }
    problems
}

fn has_proxy_of_nomads(Service { connect, .. }: &Service) -> bool {
    (connect["SidecarService"].is_object() || connect["Gateway"].is_object())
        && connect["SidecarTask"]["Driver"] != DRIVER
}
