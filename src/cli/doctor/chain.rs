//! One task's whole way to a token, walked for real: JWT, clock, login, read-back, logout.

use std::time::Duration;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use tokio::signal::unix::{SignalKind, signal};

use super::findings::Findings;
use super::usage::KeptToken;
use crate::cli::output::span;
use crate::consul::{Consul, LoggedIn, Login};
use crate::fault::Fault;
use crate::nomad::{AgentInfo, Allocation};
use crate::state::{Owner, Token};
use crate::task_dir::{Jwt, TaskDir};

/// What Consul allows between its clock and a JWT's, unless the auth method says otherwise.
const CLOCK_LEEWAY: SignedDuration = SignedDuration::from_secs(60);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ReadBack {
    create_time: Timestamp,
}

pub async fn check(
    findings: &mut Findings,
    consul: &Consul,
    agent: Option<&AgentInfo>,
    alloc: &Allocation,
    task: &str,
    kept: Option<&KeptToken<'_>>,
) -> Result<()> {
    let subject = &format!("task {task}");
    if let Some(failure) = alloc.start_failure(task) {
        findings.fail(subject, format!("it did not start: {failure}"));
    }
    let Some(kept) = kept else { return Ok(()) };
    let Some(agent) = agent else {
        findings.skip(subject, "to try its login, NOMAD_TOKEN must have agent:read");
        return Ok(());
    };
    if agent.node_id() != Some(&alloc.node_id) {
        findings.skip(
            subject,
            format!("to try its login, run this on node {:.8}, with NOMAD_ADDR at that agent", alloc.node_id),
        );
        return Ok(());
    }
    let dir = TaskDir { alloc_dir: agent.alloc_dir().join(&alloc.id), task: task.into() };
    if !alloc.is_running(task) && !kept.identity().is_in(&dir) {
        findings.skip(subject, "it is not running and has no JWT, so no login is tried");
        return Ok(());
    }
    let Some(jwt) = findings.require(subject, kept.identity().read(&dir, &alloc.id)) else { return Ok(()) };
    let Jwt { text, claims, identity } = &jwt;
    let Some(left) = claims.exp.and_then(|end| u64::try_from(end - Timestamp::now().as_second()).ok()) else {
        let message = "its JWT has expired: Nomad renews it while the task runs and its servers answer; check the clock too";
        if alloc.is_running(task) {
            findings.fail(subject, message);
        } else {
            findings.skip(subject, message);
        }
        return Ok(());
    };
    let audience = claims.aud.clone().unwrap_or_default();
    findings.ok(
        subject,
        format!(
            "the JWT of identity {identity:?} is its own, is for {audience}, and lasts another {}",
            span(left)
        ),
    );

    // An interruption from here on could leave a token behind, so these signals are caught and ignored.
    let _deferred = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let Allocation { id, node_id, job_id, namespace, .. } = alloc;
    let owner = Owner {
        node_id: node_id.into(),
        namespace: namespace.into(),
        job: job_id.into(),
        alloc_id: id.into(),
        // The daemon does not hold this token, so under the task's own name `sweep` could take it for a revived one.
        task: format!("{task}/doctor"),
    };
    let login = Login::new(text, kept.auth_method(), &owner);
    let Some(LoggedIn { token, .. }) = findings.require(subject, consul.login(login).await) else {
        return Ok(());
    };
    let logged_in = Timestamp::now();
    findings.ok(subject, "the auth method accepts the JWT and its audience, and a binding rule matches");

    if let Some(ReadBack { create_time }) =
        findings.require(subject, retry(async || read_back(consul, &token).await).await)
    {
        let life = token
            .lifetime
            .map_or("never expires".into(), |life| format!("lives for {}", span(life.as_secs())));
        findings.ok(subject, format!("the token works here, and {life}"));
        let skew = logged_in.duration_since(create_time).abs();
        if skew < CLOCK_LEEWAY {
            findings.ok(subject, "this node's clock agrees with Consul's");
        } else {
            let seconds = skew.as_secs();
            findings.fail(subject, format!("this node's clock is {seconds}s off Consul's: synchronise them"));
        }
    }
    match retry(async || consul.logout(&token).await).await {
        Ok(()) => findings.ok(subject, "the token is logged out again"),
        Err(fault) => findings.fail(
            subject,
            format!("run `consul acl token delete -id {}`, as the logout failed: {fault}", token.accessor),
        ),
    }
    Ok(())
}

async fn read_back(consul: &Consul, token: &Token) -> Result<ReadBack, Fault> {
    consul.local().agent.get(&["acl", "token", "self"], Some(&token.secret)).await
}

/// A new token may take some seconds to reach every server.
async fn retry<T>(attempt: impl AsyncFn() -> Result<T, Fault>) -> Result<T, Fault> {
    for _ in 0..10 {
        match attempt().await {
            Err(_) => tokio::time::sleep(Duration::from_millis(500)).await,
            done => return done,
        }
    }
    attempt().await
}
