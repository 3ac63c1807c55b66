//! The identities that Nomad's servers add to a job. Only their own configuration has those, but a plan, which
//! stores nothing, shows them from any agent.

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::job::{IdentityBlock, Job, or_default};

/// A plan lists services in an order of its own, and under their full names. So each gets a number in its meta.
const MARK: &str = "keeper_doctor";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct Diff {
    name: String,
    #[serde(deserialize_with = "or_default")]
    fields: Vec<Field>,
    #[serde(deserialize_with = "or_default")]
    objects: Vec<Diff>,
    #[serde(alias = "TaskGroups", rename = "Tasks", deserialize_with = "or_default")]
    parts: Vec<Diff>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Field {
    name: String,
    new: String,
}

/// Under an id that no job has, so that the plan shows all of it and not only what changes.
pub(super) fn request(job: &Json, id: &str) -> Json {
    fn each<'a>(owner: &'a mut Json, list: &str) -> impl Iterator<Item = &'a mut Json> + use<'a> {
        owner.get_mut(list).and_then(Json::as_array_mut).into_iter().flatten()
    }
    let mark_services = |owner: &mut Json| {
        for (number, service) in each(owner, "Services").enumerate() {
            service["Meta"][MARK] = json!(number.to_string());
        }
    };
    let mut job = job.clone();
    if job["Name"].is_null() {
        job["Name"] = job["ID"].clone();
    }
    job["ID"] = json!(id);
    for group in each(&mut job, "TaskGroups") {
        mark_services(group);
        each(group, "Tasks").for_each(mark_services);
    }
    json!({"Job": job, "Diff": true})
}

impl Diff {
    pub(super) fn add_identities_to(&self, job: &mut Job) {
        for group in &mut job.task_groups {
            let Some(planned_group) = self.part(&group.name) else { continue };
            planned_group.complete_services(&mut group.services);
            for task in &mut group.tasks {
                let Some(planned) = planned_group.part(&task.name) else { continue };
                planned.complete_services(&mut task.services);
                for identity in planned.objects("Identity").map(Diff::as_identity) {
                    if identity.is_nomads() && !task.identities.iter().any(IdentityBlock::is_nomads) {
                        task.identities.push(identity);
                    }
                }
            }
        }
    }

    fn complete_services(&self, services: &mut [super::Service]) {
        for planned in self.objects("Service") {
            let number = planned.field(&format!("Meta[{MARK}]")).parse::<usize>();
            let Some(service) = number.ok().and_then(|number| services.get_mut(number)) else { continue };
            service.name = planned.field("Name").into();
            if service.identity.is_none() {
                service.identity = planned.objects("Identity").next().map(Diff::as_identity);
            }
        }
    }

    fn as_identity(&self) -> IdentityBlock {
        let audiences = self.objects("Audience").flat_map(|list| &list.fields);
        IdentityBlock {
            name: self.field("Name").into(),
            audience: audiences.map(|field| field.new.clone()).collect(),
            file: self.field("File") == "true",
            env: self.field("Env") == "true",
            ttl: self.field("TTL").parse().unwrap_or_default(),
            ..IdentityBlock::default()
        }
    }

    fn part(&self, name: &str) -> Option<&Diff> {
        self.parts.iter().find(|part| part.name == name)
    }

    fn objects(&self, name: &str) -> impl Iterator<Item = &Diff> {
        self.objects.iter().filter(move |object| object.name == name)
    }

    fn field(&self, name: &str) -> &str {
        self.fields.iter().find(|field| field.name == name).map_or("", |field| &field.new)
    }
}
