//! Remembering the services and checks that pass through, so that they follow their token.

use std::sync::Arc;

use hyper::{Method, StatusCode};
use serde_json::Value as Json;

use super::forward::{Forwarded, Forwarder, Stopped, refusal_of};
use super::message::{Request, Response, TokenChange, text, token_not_found};
use crate::credential::Credential;
use crate::delivery::Services;
use crate::state::{Owner, Registration, Scope, ServiceEntry, ServicePhase};

/// For each allocation. Nomad's own jobs have a few dozen.
const MOST_DEFINITIONS: usize = 1024;
const MOST_BYTES: usize = 4 << 20;

/// A credential that services are registered with.
pub trait Registrant: Send + Sync {
    fn owner(&self) -> &Owner;
    fn credential(&self) -> &Credential;
    fn services(&self) -> &Services;
}

#[derive(Clone, Copy)]
pub enum Sender<'a> {
    Kept(&'a dyn Registrant),
    Other(TokenChange<'a>),
}

pub enum Operation {
    RegisterService,
    RegisterCheck,
    DeregisterService(String),
    DeregisterCheck(String),
}

impl Operation {
    pub fn of(method: &Method, path: &str) -> Option<Self> {
        if method != Method::PUT {
            return None;
        }
        match path.strip_prefix("/v1/agent/")?.split_once('/')? {
            ("service", "register") => Some(Self::RegisterService),
            ("check", "register") => Some(Self::RegisterCheck),
            ("service", rest) => Some(Self::DeregisterService(rest.strip_prefix("deregister/")?.into())),
            ("check", rest) => Some(Self::DeregisterCheck(rest.strip_prefix("deregister/")?.into())),
            _ => None,
        }
    }
}

pub struct Registrations<'a> {
    pub forwarder: &'a Forwarder,
    pub sender: Sender<'a>,
    /// Everyone who may hold a service, the sender among them.
    pub all: Vec<Arc<dyn Registrant>>,
}

impl Registrations<'_> {
    pub async fn handle(&self, operation: Operation, request: &mut Request) -> Result<Response, Stopped> {
        let body = match (&operation, request.buffered()) {
            (Operation::DeregisterService(id), _) => return self.deregister_service(id, request).await,
            (Operation::DeregisterCheck(id), _) => return self.deregister_check(id, request).await,
            (_, Some(body)) => body,
            (_, None) if matches!(self.sender, Sender::Other(_)) => {
                return Ok(self.send(request).await?.response);
            }
            (_, None) => {
                return Ok(text(
                    StatusCode::PAYLOAD_TOO_LARGE,
                    "keeper: the definition is too large to keep",
                ));
            }
        };
        // Consul refuses what is not JSON, and says why.
        let Ok(definition) = serde_json::from_slice(body) else {
            return Ok(self.send(request).await?.response);
        };
        let size = body.len();
        match operation {
            Operation::RegisterService => self.register_service(definition, size, request).await,
            _ => self.register_check(definition, size, request).await,
        }
    }

    async fn send(&self, request: &mut Request) -> Result<Forwarded, Stopped> {
        match self.sender {
            Sender::Kept(kept) => self.forwarder.send_as(kept.credential(), request).await,
            Sender::Other(token) => {
                Ok(Forwarded { response: self.forwarder.send(request, token).await, token: None })
            }
        }
    }

    fn holder(&self, holds: impl Fn(&Registration) -> bool) -> Option<&dyn Registrant> {
        self.all.iter().map(|one| &**one).find(|one| one.services().find(&holds).is_some())
    }

    async fn register_service(
        &self,
        body: Json,
        size: usize,
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        let name = field(&body, &["name"]).unwrap_or_default().to_owned();
        let id = field(&body, &["id"]).unwrap_or(&name).to_owned();
        let mut registration =
            Registration { id, name, scope: Some(scope_of(request)), size, ..Registration::of(body) };
        let check_ids = check_ids(&registration);
        if let Some(refusal) =
            self.refuse_anothers(|other| other.id == registration.id || has_any_check(other, &check_ids))
        {
            return Ok(refusal);
        }

        // The service may pass from one credential to another, as from one run of a task to the next.
        let id = registration.id.clone();
        let earlier = self.holder(|other| other.id == id).filter(|holder| !self.is_sender(*holder));
        let _earliers_turn = match earlier {
            Some(earlier) => Some(earlier.services().turn().await),
            None => None,
        };
        let response = match self.sender {
            Sender::Kept(kept) => {
                let replaces_checks =
                    request.query("replace-existing-checks").is_some_and(|value| value != "false");
                let change = |present: Option<&Registration>| {
                    if let Some(present) = present.filter(|_| !replaces_checks) {
                        registration.checks = present.checks.clone();
                        registration.checks.retain(|id, _| !check_ids.contains(id));
                    }
                    Some(registration)
                };
                self.remember_and_send(kept, &id, change, request).await?
            }
            Sender::Other(_) => self.send(request).await?.response,
        };
        if let Some(earlier) = earlier
            && response.status().is_success()
        {
            earlier.services().set(earlier.credential(), &id, None);
        }
        Ok(response)
    }

    /// A check that belongs to no service of the sender's is passed on, and not kept.
    async fn register_check(
        &self,
        body: Json,
        size: usize,
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        let service_id = field(&body, &["serviceid", "service_id"]).unwrap_or_default().to_owned();
        let ids = [field(&body, &["id", "checkid", "name"]).unwrap_or_default().to_owned()];
        if let Some(refusal) =
            self.refuse_anothers(|other| other.id == service_id || has_any_check(other, &ids))
        {
            return Ok(refusal);
        }
        let Sender::Kept(kept) = self.sender else { return Ok(self.send(request).await?.response) };
        let change = |present: Option<&Registration>| {
            let mut registration = present?.clone();
            remove_check(&mut registration, &ids[0]);
            registration.checks.insert(ids[0].clone(), (body, size));
            Some(registration)
        };
        self.remember_and_send(kept, &service_id, change, request).await
    }

    /// The record comes first: if we died between the two, nothing would move the service to the next token.
    async fn remember_and_send(
        &self,
        kept: &dyn Registrant,
        id: &str,
        change: impl FnOnce(Option<&Registration>) -> Option<Registration>,
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        let (services, credential, background) =
            (kept.services(), kept.credential(), &self.forwarder.background);
        let _turn = services.turn().await;
        if background.is_stopped() {
            return Err(Stopped);
        }
        if services.is_closing() {
            return Ok(token_not_found());
        }
        let before = services.find(|one| one.id == id);
        let present = before.as_ref().filter(|entry| entry.phase == ServicePhase::Wanted);
        let Some(registration) = change(present.map(|entry| &*entry.registration)) else {
            return Ok(self.send(request).await?.response);
        };
        if let Some(refusal) = self.refuse_past_limits(kept, &registration) {
            return Ok(refusal);
        }
        let is_whole = registration.checks.is_empty();
        let mut entry = ServiceEntry {
            registration: Arc::new(registration),
            phase: ServicePhase::Wanted,
            registered_with: None,
        };
        services.set(credential, id, Some(entry.clone()));
        tokio::select! {
            () = credential.save() => {}
            () = background.stopped() => return Err(Stopped),
        }

        let Forwarded { response, token } = self.send(request).await?;
        let serial = token.map(|issued| issued.serial);
        if response.status().is_success() {
            // With several requests behind it, the service has this token only if the others had it too.
            if is_whole || present.is_some_and(|entry| entry.registered_with == serial) {
                entry.registered_with = serial;
            }
            services.set(credential, id, Some(entry));
        } else if response.status() != StatusCode::BAD_GATEWAY {
            services.set(credential, id, before);
        }
        Ok(response)
    }

    /// It goes on with its caller's token, so Consul decides whether it is allowed. Afterwards the services
    /// consumer makes sure that a live token was behind the service, or else deregisters it once more.
    async fn deregister_service(&self, id: &str, request: &mut Request) -> Result<Response, Stopped> {
        let is_it = |one: &Registration| one.id == id;
        self.deregister(is_it, |entry| entry.phase = ServicePhase::Deregistered, request).await
    }

    async fn deregister_check(&self, id: &str, request: &mut Request) -> Result<Response, Stopped> {
        let ids = [id.to_owned()];
        let has_it = |one: &Registration| has_any_check(one, &ids);
        self.deregister(has_it, |entry| remove_check(Arc::make_mut(&mut entry.registration), id), request)
            .await
    }

    async fn deregister(
        &self,
        is_affected: impl Fn(&Registration) -> bool,
        change: impl FnOnce(&mut ServiceEntry),
        request: &mut Request,
    ) -> Result<Response, Stopped> {
        if let Some(refusal) = self.refuse_anothers(&is_affected) {
            return Ok(refusal);
        }
        let Some(holder) = self.holder(&is_affected) else { return Ok(self.send(request).await?.response) };
        let _turn = holder.services().turn().await;
        if self.forwarder.background.is_stopped() {
            return Err(Stopped);
        }
        let _in_flight = self.forwarder.background.brief_work();
        let mut response = self.send(request).await?.response;
        let is_gone = response.status().is_success()
            || refusal_of(&mut response).await.is_some_and(|refusal| refusal.is_unknown_service());
        if is_gone && let Some(mut entry) = holder.services().find(&is_affected) {
            change(&mut entry);
            holder.services().set(holder.credential(), &entry.registration.id.clone(), Some(entry));
        }
        Ok(response)
    }

    fn is_sender(&self, other: &dyn Registrant) -> bool {
        matches!(self.sender, Sender::Kept(kept) if std::ptr::addr_eq(kept, other))
    }

    /// Replicas may write each other's services as far as Consul is concerned. Here they may not, as the
    /// service would then be removed with the wrong allocation.
    fn refuse_anothers(&self, is_affected: impl Fn(&Registration) -> bool) -> Option<Response> {
        let Sender::Kept(kept) = self.sender else { return None };
        let is_in_the_way = |other: &Arc<dyn Registrant>| {
            let entry = other.services().find(&is_affected);
            other.owner().alloc_id != kept.owner().alloc_id
                && entry.is_some_and(|entry| entry.phase == ServicePhase::Wanted)
        };
        let message = "Permission denied: keeper holds this service or check for another allocation; use an id of your own";
        self.all.iter().any(is_in_the_way).then(|| text(StatusCode::FORBIDDEN, message))
    }

    fn refuse_past_limits(&self, kept: &dyn Registrant, new: &Registration) -> Option<Response> {
        let (mut definitions, mut bytes) = weigh(new);
        for other in self.all.iter().filter(|other| other.owner().alloc_id == kept.owner().alloc_id) {
            for entry in
                other.services().state().entries.iter().filter(|entry| entry.registration.id != new.id)
            {
                let (more_definitions, more_bytes) = weigh(&entry.registration);
                definitions += more_definitions;
                bytes += more_bytes;
            }
        }
        let message =
            "keeper holds at most 1024 services and checks for an allocation, and 4 MiB of their definitions";
        (definitions > MOST_DEFINITIONS || bytes > MOST_BYTES)
            .then(|| text(StatusCode::TOO_MANY_REQUESTS, message))
    }
}

/// The number of its definitions, and their bytes.
fn weigh(registration: &Registration) -> (usize, usize) {
    let check_bytes: usize = registration.checks.values().map(|(_, size)| size).sum();
    (
        1 + registration.checks.len() + inner_checks(&registration.body).count(),
        registration.size + check_bytes,
    )
}

pub fn scope_of(request: &Request) -> Scope {
    let find = |parameter, header| {
        let value = request.query(parameter).map(String::from).or(request.header(header).map(String::from));
        value.filter(|value| !value.is_empty())
    };
    Scope { ns: find("ns", "x-consul-namespace"), partition: find("partition", "x-consul-partition") }
}

/// Consul reads a field's name in any case.
fn member<'a>(object: &'a Json, name: &str) -> Option<&'a Json> {
    object.as_object()?.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
}

/// The first of these fields that is set.
fn field<'a>(object: &'a Json, names: &[&str]) -> Option<&'a str> {
    names.iter().find_map(|name| member(object, name)?.as_str().filter(|text| !text.is_empty()))
}

/// The checks inside a service's definition.
fn inner_checks(service: &Json) -> impl Iterator<Item = &Json> {
    let list = member(service, "checks").and_then(Json::as_array).into_iter().flatten();
    list.chain(member(service, "check").filter(|check| check.is_object()))
}

fn check_ids(registration: &Registration) -> Vec<String> {
    inner_checks(&registration.body).filter_map(|check| field(check, &["checkid"])).map(Into::into).collect()
}

fn has_any_check(registration: &Registration, ids: &[String]) -> bool {
    let is_one = |check| field(check, &["checkid"]).is_some_and(|id| ids.iter().any(|wanted| wanted == id));
    ids.iter().any(|id| registration.checks.contains_key(id)) || inner_checks(&registration.body).any(is_one)
}

fn remove_check(registration: &mut Registration, id: &str) {
    registration.checks.remove(id);
    let is_it = |check: &Json| field(check, &["checkid"]) == Some(id);
    let Some(service) = registration.body.as_object_mut() else { return };
    service.retain(|name, value| !(name.eq_ignore_ascii_case("check") && is_it(value)));
    for (name, value) in service {
        if name.eq_ignore_ascii_case("checks")
            && let Some(checks) = value.as_array_mut()
        {
            checks.retain(|check| !is_it(check));
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_check_that_was_deregistered_is_not_registered_again_with_its_service() {
        let body =
            json!({"ID": "s", "checks": [{"CheckID": "a"}, {"checkid": "b"}], "Check": {"CheckID": "c"}});
        let mut registration = Registration::of(body);
        registration.checks.insert("d".into(), (json!({}), 2));
        assert_eq!(weigh(&registration).0, 5);
        for id in ["b", "c", "d"] {
            assert!(has_any_check(&registration, &[id.into()]));
            remove_check(&mut registration, id);
        }
        assert_eq!((check_ids(&registration), weigh(&registration).0), (vec!["a".to_owned()], 2));
    }
}
