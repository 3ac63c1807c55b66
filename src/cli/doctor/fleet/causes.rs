//! From a survey to findings, grouped by cause and the worst first. It is pure.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::survey::Survey;
use crate::cli::catalog::{Entry, Hosts};
use crate::cli::doctor::acls::Acls;
use crate::cli::doctor::setting::{Setting, version};
use crate::cli::doctor::{job, native, usage};
use crate::cli::output::short;
use crate::consul::login_meta;
use crate::nomad::{AgentInfo, Allocation, Group, Job, Node};
use crate::state::Owner;

pub struct Cause {
    pub subject: &'static str,
    pub all_clear: &'static str,
    pub advice: &'static str,
    pub items: Vec<String>,
}

/// An allocation that ran all through the survey, with its job as it runs.
struct Running<'a> {
    alloc: &'a Allocation,
    job: &'a Job,
    group: &'a Group,
    node: Option<&'a Node>,
}

/// A cause that could not be looked for is left out.
pub fn find(survey: &Survey, agent: Option<&AgentInfo>, acls: Option<&Acls>) -> Vec<Cause> {
    let running = running(survey);
    let has_jobs = survey.allocations.is_some();
    let mut causes = Vec::new();
    if let Some(descriptions) = survey.token_descriptions.as_ref().filter(|_| has_jobs) {
        let Tokens { dead, past_relay } = tokens(&running, descriptions);
        causes.push(Cause {
            subject: "dead tokens",
            all_clear: "this datacenter has the tokens that the running allocations should have",
            advice: "these run without their Consul tokens. On a node with keeper, `nomad-driver-keeper status` says \
                     why. For a token that is not listed there, replace the allocation with `nomad alloc stop`",
            items: dead,
        });
        if survey.nodes.is_some() {
            causes.push(Cause {
                subject: "tokens that bypass the relay",
                all_clear: "on the nodes with the relay, it keeps every token that Nomad has logged in for",
                advice: "their nodes have the relay, but Nomad did not log in through it. Run `nomad-driver-keeper \
                         doctor` on those nodes, and then replace the allocations with `nomad alloc stop`",
                items: past_relay,
            });
        }
    }
    if has_jobs && survey.catalog.is_some() {
        causes.push(Cause {
            subject: "orphaned services",
            all_clear: "no service that CONSUL_HTTP_TOKEN may read has outlived its allocation",
            advice: "their allocations are over, or in a namespace that NOMAD_TOKEN is denied. With a management token, \
                     `nomad-driver-keeper sweep --yes` removes those that are over",
            items: orphaned_services(survey),
        });
    }
    if has_jobs && survey.nodes.is_some() {
        causes.push(Cause {
            subject: "jobs at risk",
            all_clear: "these checks found no fault in a running job",
            advice: "each line has its fix",
            items: for_each_group(&running, |one| match one.node {
                Some(node) => job::risks(one.job, one.group, &Setting::of_node(node, agent, acls)),
                None => Vec::new(),
            }),
        });
        causes.push(Cause {
            subject: "jobs that the relay cannot keep",
            all_clear: "no running job needs a change for the relay",
            advice: "change these, also before you turn the relay on",
            items: for_each_group(&running, |one| native::obstacles_to_relay(one.group)),
        });
    }
    if let Some(nodes) = &survey.nodes {
        causes.extend(node_causes(nodes));
    }
    causes
}

fn running(survey: &Survey) -> Vec<Running<'_>> {
    let Some((before, after)) = &survey.allocations else { return Vec::new() };
    let still_up: HashSet<_> = after.iter().filter(|alloc| alloc.is_up()).map(|alloc| &alloc.id).collect();
    let nodes: HashMap<_, _> = survey.nodes.iter().flatten().map(|node| (&node.id, node)).collect();
    let mut running = Vec::new();
    for alloc in before.iter().filter(|alloc| alloc.is_up() && still_up.contains(&alloc.id)) {
        // In the midst of a deployment, an allocation may run other tasks than its job now has.
        let job = survey.jobs.get(&(alloc.namespace.clone(), alloc.job_id.clone()));
        let Some(job) = job.filter(|job| job.version == alloc.job_version) else { continue };
        if let Some(group) = job.task_groups.iter().find(|group| group.name == alloc.task_group) {
            running.push(Running { alloc, job, group, node: nodes.get(&alloc.node_id).copied() });
        }
    }
    running
}

/// The labels of tasks and services.
struct Tokens {
    dead: Vec<String>,
    /// Nomad holds the token itself, though the node has the relay.
    past_relay: Vec<String>,
}

fn tokens(running: &[Running], descriptions: &[String]) -> Tokens {
    // A token of ours names its allocation. One of Nomad's own has only the name of a task or service.
    let mut kept = HashSet::new();
    let mut nomads = HashMap::<String, usize>::new();
    for description in descriptions {
        if let Some(owner) = Owner::from_description(description) {
            kept.insert((owner.alloc_id, owner.task));
        } else if let Some(name) = login_meta(description).and_then(|mut meta| meta.remove("requested_by")) {
            *nomads.entry(name).or_default() += 1;
        }
    }

    let (mut dead, mut past_relay) = (Vec::new(), Vec::new());
    let mut needs_nomads = BTreeMap::<String, Vec<String>>::new();
    for Running { alloc, group, node, .. } in running {
        let has_kept = |name: &str| kept.contains(&(alloc.id.clone(), name.to_owned()));
        let label = |name: &str| format!("{}/{} {}/{name}", alloc.namespace, alloc.job_id, short(&alloc.id));
        let mut expect_nomads = |requested_by: String, owner: &str| {
            if node.is_some_and(Node::has_relay) && nomads.contains_key(&requested_by) {
                past_relay.push(label(owner));
            }
            needs_nomads.entry(requested_by).or_default().push(label(owner));
        };
        let ours: Vec<_> = usage::kept_tokens(group).map(|token| &token.task.name).collect();
        for task in group.tasks.iter().filter(|task| alloc.is_running(&task.name) && !has_kept(&task.name)) {
            if ours.contains(&&task.name) {
                dead.push(label(&task.name));
            } else if task.nomads_identity().is_some() {
                expect_nomads(format!("nomad_task_{}", task.name), &task.name);
            }
        }
        // What a variable in a service's name stands for is known only on the node.
        for service in group.all_services().filter(|one| one.identity.is_some() && !one.name.contains("${")) {
            let owner = format!("service:{}", service.name);
            if !has_kept(&owner) {
                expect_nomads(format!("nomad_service_{}", service.name), &owner);
            }
        }
    }
    for (name, labels) in needs_nomads {
        match nomads.get(&name).copied().unwrap_or(0) {
            0 => dead.extend(labels),
            alive if alive < labels.len() => {
                dead.push(format!("at least {} of: {}", labels.len() - alive, labels.join(", ")));
            }
            _ => {}
        }
    }
    dead.sort();
    past_relay.sort();
    Tokens { dead, past_relay }
}

fn orphaned_services(survey: &Survey) -> Vec<String> {
    let Some((before, after)) = &survey.allocations else { return Vec::new() };
    let all = || before.iter().chain(after);
    let listed: HashSet<_> = all().map(|alloc| &*alloc.id).collect();
    let living: HashSet<_> = all().filter(|alloc| !alloc.is_over()).map(|alloc| &*alloc.id).collect();
    let our_hosts = Hosts::of(survey.nodes.as_deref().unwrap_or_default());
    let mut items = Vec::new();
    for entry @ Entry { id, alloc_id, node, .. } in survey.catalog.iter().flatten() {
        // An allocation that Nomad does not list may be hidden from us, or be another cluster's.
        let would_be_listed = our_hosts.have(entry) && survey.sees_all_namespaces;
        if !living.contains(&**alloc_id) && (listed.contains(&**alloc_id) || would_be_listed) {
            items.push(format!("{id} on {node}"));
        }
    }
    items
}

/// Each problem once, however many allocations have it.
fn for_each_group(running: &[Running], problems: impl Fn(&Running) -> Vec<String>) -> Vec<String> {
    let mut items = BTreeSet::new();
    for one in running {
        let Allocation { namespace, job_id, task_group, .. } = one.alloc;
        items.extend(
            problems(one)
                .iter()
                .map(|problem| format!("{namespace}/{job_id}, group {task_group}: {problem}")),
        );
    }
    items.into_iter().collect()
}

fn node_causes(nodes: &[Node]) -> [Cause; 3] {
    let (mut missing, mut without_relay, mut old) = (Vec::new(), Vec::new(), Vec::new());
    for node in nodes.iter().filter(|node| node.is_ready()) {
        let label = format!("{} {}", short(&node.id), node.name);
        let Some(keeper) = node.keeper() else {
            missing.push(label);
            continue;
        };
        if !keeper.healthy {
            missing.push(format!("{label}: {}", keeper.health_description));
            continue;
        }
        if !node.has_relay() {
            without_relay.push(label.clone());
        }
        let theirs = keeper.attribute("version").unwrap_or_default();
        if version(theirs) < version(env!("CARGO_PKG_VERSION")) {
            old.push(format!("{label}: {theirs}"));
        }
    }
    [
        Cause {
            subject: "nodes without keeper",
            all_clear: "every ready node has a healthy keeper",
            advice: "run `nomad-driver-keeper doctor` on each, which says what is missing",
            items: missing,
        },
        Cause {
            subject: "nodes without the relay",
            all_clear: "every node with keeper has the relay on",
            advice: "Nomad's own tokens are not kept there. `nomad-driver-keeper setup --dry-run` prints the blocks to add",
            items: without_relay,
        },
        Cause {
            subject: "nodes with an old keeper",
            all_clear: "no node has an older keeper than this command",
            advice: "run `nomad-driver-keeper install --plugin-dir DIR` on each, with this release",
            items: old,
        },
    ]
}
