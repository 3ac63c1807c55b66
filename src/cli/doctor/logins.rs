//! What Consul would answer to each login of a group, keeper's and Nomad's. Pure.

use regex_lite::Regex;

use super::acls::{Acls, AuthMethod};
use super::findings::Findings;
use super::selector::{self, Values};
use super::setting::Setting;
use super::usage::kept_tokens;
use crate::BINARY;
use crate::cli::setup::{TASKS_POLICY, TASKS_RULES};
use crate::nomad::{Group, IdentityBlock, Job};

const TASK_CLAIM: &str = "nomad_task";
const SERVICE_CLAIM: &str = "nomad_service";

struct Login<'a> {
    job: &'a Job,
    /// [`TASK_CLAIM`] or [`SERVICE_CLAIM`], and its value.
    claim: (&'static str, &'a str),
    identity: &'a IdentityBlock,
    method: &'a str,
}

enum Verdict {
    Accepted,
    Refused(String),
    Unknown(&'static str),
}

pub fn check(findings: &mut Findings, job: &Job, group: &Group, setting: &Setting, acls: &Acls) {
    let mut report = |subject: String, login: Option<Login>, preface: &str| {
        let Some(login) = login else {
            return findings.skip(&subject, "not checked, as the client's auth method is not known");
        };
        let method = format!("auth method {:?}", login.method);
        match login.verdict(acls) {
            Verdict::Accepted => {
                findings.ok(&subject, format!("{method} takes its audience, and a rule gives it rights"))
            }
            Verdict::Refused(reason) => findings.fail(&subject, format!("{preface}{method} {reason}")),
            Verdict::Unknown(reason) => findings.skip(&subject, format!("not checked, as {reason}")),
        }
    };
    for token in kept_tokens(group) {
        let Some(identity) = token.identity_block() else { continue };
        let claim = (TASK_CLAIM, &*token.task.name);
        let login = setting.method_of(&token).map(|method| Login { job, claim, identity, method });
        report(format!("keeper's login for task {}", token.task.name), login, "");
    }
    for task in &group.tasks {
        let Some(identity) = task.nomads_identity() else { continue };
        let claim = (TASK_CLAIM, &*task.name);
        let login = setting.task_method.map(|method| Login { job, claim, identity, method });
        let is_for_template = setting.predates([1, 10, 0]) && !task.templates.is_empty();
        let preface = if is_for_template {
            "before 1.10, Nomad logs in for each task with a template, and "
        } else {
            ""
        };
        report(format!("Nomad's login for task {}", task.name), login, preface);
    }
    for service in group.all_services().filter(|service| service.is_in_consul()) {
        let Some(identity) = &service.identity else { continue };
        let claim = (SERVICE_CLAIM, &*service.name);
        let login = setting.service_method.map(|method| Login { job, claim, identity, method });
        report(format!("Nomad's login for service {}", service.name), login, "");
    }
}

impl Login<'_> {
    fn verdict(&self, acls: &Acls) -> Verdict {
        let Some(method) = acls.methods.get(self.method) else {
            return Verdict::Refused(format!(
                "does not exist. Correct its name, or run:\n{BINARY} setup --auth-method {}",
                self.method
            ));
        };
        let audiences = method.config.bound_audiences.as_deref().unwrap_or_default();
        if !self.identity.audience.iter().any(|audience| audiences.contains(audience)) {
            return Verdict::Refused(match audiences.first() {
                Some(audience) => {
                    format!("does not accept its audience. Set in its identity:\naud = [{audience:?}]")
                }
                None => "accepts no audience. Give it BoundAudiences".into(),
            });
        }
        if self.claim.1.is_empty() || self.claim.1.contains("${") {
            return Verdict::Unknown("its name is known only on the node");
        }
        self.verdict_of_rules(acls, &self.values(method))
    }

    fn verdict_of_rules(&self, acls: &Acls, values: &Values) -> Verdict {
        let (mut has_rights, mut is_uncertain, mut missing_roles) = (false, false, Vec::new());
        for rule in acls.rules.iter().filter(|rule| rule.auth_method == self.method) {
            let name = match (selector::matches(&rule.selector, values), bind_name(&rule.bind_name, values)) {
                (Some(false), _) => continue,
                (Some(true), Some(name)) => name,
                _ => {
                    is_uncertain = true;
                    continue;
                }
            };
            if !is_legal_name(&rule.bind_type, &name) {
                return Verdict::Refused(format!(
                    "has a binding rule that makes the illegal name {name:?}, which fails the login. Use only letters, \
                     digits, - and _ in the names of the job, its tasks and its services"
                ));
            }
            match &*rule.bind_type {
                "role" if !acls.roles.contains(&name) => missing_roles.push(name),
                "policy" if !acls.policies.contains(&name) => {}
                _ => has_rights = true,
            }
        }
        if has_rights {
            Verdict::Accepted
        } else if is_uncertain {
            Verdict::Unknown("a binding rule uses claims or syntax that only Consul can judge")
        } else if let Some(role) = missing_roles.iter().max_by_key(|role| role.len()) {
            // The longest name is the likeliest to be this task's alone.
            Verdict::Refused(format!(
                "gives it only roles that do not exist: {}. Create one with the policies that it needs. For the \
                 catalog alone, run:\n{}",
                missing_roles.join(", "),
                create_role(role, acls)
            ))
        } else {
            Verdict::Refused(format!(
                "has no binding rule that gives it anything. {}",
                self.add_rule(acls, values)
            ))
        }
    }

    fn values(&self, method: &AuthMethod) -> Values {
        let Job { id, parent_id, namespace, .. } = self.job;
        let mut values = Values::new();
        for (claim, name) in method.config.claim_mappings.iter().flatten() {
            let value = match claim.trim_start_matches('/') {
                "nomad_namespace" => Some(&**namespace),
                "nomad_job_id" if parent_id.is_empty() => Some(&**id),
                "nomad_job_id" => Some(&**parent_id),
                own if own == self.claim.0 => Some(self.claim.1),
                TASK_CLAIM | SERVICE_CLAIM => continue,
                _ => None,
            };
            values.insert(name.clone(), value.map(Into::into));
        }
        values
    }

    /// A rule for this task or service alone.
    fn add_rule(&self, acls: &Acls, values: &Values) -> String {
        let (claim, name) = self.claim;
        let mut conditions = Vec::new();
        for (key, value) in values {
            if let Some(value) = value {
                conditions.push(format!("value.{key} == {value:?}"));
            }
        }
        let selector = conditions.join(" and ");
        let is_mapped = values.values().flatten().any(|value| value == name);
        let role = format!("nomad-{}-{}-{name}", self.job.namespace, self.job.id).to_lowercase();
        let (kind, bound) = if claim == SERVICE_CLAIM { ("service", name) } else { ("role", &*role) };
        if !is_mapped || selector.contains('\'') || !is_legal_name(kind, bound) {
            return format!("Add one for the claim {claim} = {name:?}");
        }
        let rule = format!(
            "consul acl binding-rule create -method {} -bind-type {kind} -bind-name {bound} -selector '{selector}'",
            self.method
        );
        if kind == "role" && !acls.roles.contains(bound) {
            format!("For one that lets it read the catalog, run:\n{}\n{rule}", create_role(bound, acls))
        } else {
            format!("Run:\n{rule}")
        }
    }
}

fn create_role(name: &str, acls: &Acls) -> String {
    let role = format!("consul acl role create -name {name} -policy-name {TASKS_POLICY}");
    if acls.policies.contains(TASKS_POLICY) {
        return role;
    }
    format!(
        "consul acl policy create -name {TASKS_POLICY} -rules '{}'\n{role}",
        TASKS_RULES.trim().replace('\n', " ")
    )
}

/// Consul puts the values in in lower case, and nothing for a claim that the JWT lacks.
fn bind_name(template: &str, values: &Values) -> Option<String> {
    let (mut name, mut rest) = (String::new(), template);
    while let Some((before, variable)) = rest.split_once("${") {
        let (variable, after) = variable.split_once('}')?;
        name += before;
        if let Some(value) = values.get(variable.trim().strip_prefix("value.")?) {
            name += &value.as_ref()?.to_lowercase();
        }
        rest = after;
    }
    Some(name + rest)
}

fn is_legal_name(kind: &str, name: &str) -> bool {
    let pattern = match kind {
        "service" | "node" => "^[a-z0-9]([a-z0-9_-]*[a-z0-9])?$",
        "role" | "policy" => "^[A-Za-z0-9_-]{1,256}$",
        _ => return true,
    };
    Regex::new(pattern).is_ok_and(|legal| legal.is_match(name))
}
