//! The key `_keeper/token`, which the relay answers itself: the live token of the task whose alias asks.
//! A template that reads it gives a task on any driver its token, and Nomad gives the notice.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::HeaderValue;
use hyper::{Method, StatusCode};
use serde_json::json;
use tokio::time::timeout;

use super::kept_login::KeptLogin;
use crate::proxy::forward::{Forwarder, Stopped};
use crate::proxy::message::{self, Request, Response, text, token_not_found};
use crate::state::IssuedToken;

pub const PATH: &str = "/v1/kv/_keeper/token";
/// As in Consul.
const USUAL_WAIT: Duration = Duration::from_secs(300);
const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub async fn answer(
    forwarder: &Forwarder,
    login: Option<&KeptLogin>,
    request: &mut Request,
) -> Result<Response, Stopped> {
    let Some(login) = login.filter(|login| login.spec.is_task && request.head.method == Method::GET) else {
        let message = "Permission denied: _keeper/token can only be read, and only with the token that Nomad got for a \
                       task through this relay. Give the task a consul block, and the servers a task_identity";
        return Ok(text(StatusCode::FORBIDDEN, message));
    };
    let credential = &login.credential;
    let known_index = request.query("index").and_then(|index| index.parse::<u64>().ok());
    let current = || credential.state(|tokens| tokens.current.clone());
    if current().is_some_and(|issued| Some(index_of(&issued)) == known_index) {
        let has_changed = || {
            !login.is_open()
                || credential.live_token().is_some_and(|live| Some(index_of(&live)) != known_index)
        };
        // Any blocking query may end early, so at our stop the caller simply asks again, and our successor answers.
        tokio::select! {
            _ = timeout(wait_of(request), credential.until(has_changed)) => {}
            () = forwarder.background.stopped() => {}
        }
    } else {
        forwarder.token_of(credential).await?;
    }

    let Some(issued) = current().filter(|_| login.is_open()) else { return Ok(token_not_found()) };
    let is_unchanged = Some(index_of(&issued)) == known_index;
    if !is_unchanged && forwarder.background.is_stopped() {
        return Err(Stopped);
    }
    if !is_unchanged && credential.live_token().is_none() {
        let reason = credential.worst_fault().map(|fault| fault.message).unwrap_or_default();
        return Ok(text(
            StatusCode::SERVICE_UNAVAILABLE,
            format!("keeper has no live token for this task: {reason}"),
        ));
    }
    login.note_fetch(issued.serial);
    Ok(reply(&issued, request.query("raw").is_some()))
}

/// Consul's indexes begin at 1.
fn index_of(issued: &IssuedToken) -> u64 {
    u64::from(issued.serial) + 1
}

fn wait_of(request: &Request) -> Duration {
    let asked = request.query("wait").and_then(|wait| wait.parse::<jiff::SignedDuration>().ok());
    match asked {
        Some(wait) if wait.is_positive() => wait.unsigned_abs().min(LONGEST_WAIT),
        _ => USUAL_WAIT,
    }
}

fn reply(issued: &IssuedToken, is_raw: bool) -> Response {
    let (secret, index) = (issued.token.secret.expose(), index_of(issued));
    let mut response = if is_raw {
        text(StatusCode::OK, secret)
    } else {
        let value = STANDARD.encode(secret);
        let entry = json!({"Key": "_keeper/token", "Value": value, "Flags": 0, "LockIndex": 0, "CreateIndex": 1, "ModifyIndex": index});
        message::json(json!([entry]).to_string())
    };
    let headers = response.headers_mut();
    headers.insert("x-consul-index", index.into());
    headers.insert("x-consul-lastcontact", HeaderValue::from_static("0"));
    headers.insert("x-consul-knownleader", HeaderValue::from_static("true"));
    response
}
