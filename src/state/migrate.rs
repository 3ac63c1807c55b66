//! From format 1 to format 2.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::common::ExtraFile;
use super::format1::{self, Stage};
use super::format2::*;
use crate::time::Moment;

/// Also returns the `file` blocks, which format 1 keeps inside the record.
pub fn token(old: format1::TokenRecord) -> (TokenRecord, Vec<ExtraFile>) {
    let format1::TokenRecord { boot, spec, state, spare_jwt } = old;
    let services = services(spec.services, &state);
    let mut consumers = BTreeSet::new();
    if state.stage != Stage::Closed {
        consumers.extend([Consumer::Files, Consumer::Notice]);
    }
    if !services.entries.is_empty() {
        consumers.insert(Consumer::Services);
    }
    let notice = NoticeState {
        known_serial: state.rotations.saturating_sub(state.notice_at.is_some().into()),
        was_incomplete: false,
        due_at: state.notice_at,
    };
    let task = match spec.task {
        format1::TaskKind::Process { run, change, sets_variables } => {
            let names = if sets_variables { &["CONSUL_HTTP_TOKEN", "CONSUL_TOKEN"][..] } else { &[] };
            TaskKind::Process { run, change, variables: names.iter().map(|name| name.to_string()).collect() }
        }
        format1::TaskKind::Served { companion } => TaskKind::Served { companion },
    };
    let format1::Files { readers, extra, connect, proxy } = spec.files;
    let spec = Arc::new(TokenSpec {
        owner: spec.owner.into(),
        dir: spec.dir,
        identity: spec.identity.into(),
        auth_method: spec.auth_method,
        files: FilesSpec { readers, has_extra: !extra.is_empty(), connect, proxy },
        splay: spec.policy.splay,
        logout_delay: spec.policy.logout_delay,
        task,
        endpoint: None,
        outlasts_expiry: false,
    });
    let close_at = state.close_at;
    let delivery = DeliveryState { tokens: tokens(state, consumers), notice, services };
    (TokenRecord { boot, spec, delivery, close_at, spare_jwt }, extra)
}

fn services(bodies: Vec<serde_json::Value>, state: &format1::TokenState) -> ServicesState {
    let is_closing = matches!(state.stage, Stage::Stopping | Stage::Closed);
    let phase = match (state.advertised, is_closing) {
        (false, false) => ServicePhase::Pending,
        (true, false) => ServicePhase::Wanted,
        (true, true) => ServicePhase::Unwanted,
        (false, true) => return ServicesState { is_closing, ..ServicesState::default() },
    };
    let entry =
        |body| ServiceEntry { registration: Arc::new(Registration::of(body)), phase, registered_with: None };
    ServicesState { entries: bodies.into_iter().map(entry).collect(), is_closing, ..ServicesState::default() }
}

fn tokens(old: format1::TokenState, consumers: BTreeSet<Consumer>) -> TokenState {
    let issued = |format1::IssuedToken { token, issued, renew_at }, serial| IssuedToken {
        token,
        serial,
        issued_at: issued,
        renew_at,
    };
    let mut retiring = Vec::new();
    for format1::RetiringToken { issued: token, logout_at } in old.retiring {
        let mut used_by = consumers.clone();
        if logout_at.is_some() {
            used_by.retain(|consumer| *consumer == Consumer::Services);
        }
        // Format 1 marks a token that nobody has seen with a logout at time zero.
        if logout_at == Some(Moment::ZERO) {
            used_by.clear();
        }
        let issued = issued(token, old.rotations.saturating_sub(1));
        retiring.push(RetiringToken { issued, used_by, keep_until: logout_at.unwrap_or_default() });
    }
    let next_serial = old.rotations + u32::from(old.current.is_some());
    TokenState {
        consumers,
        candidate: old.candidate.map(|token| issued(token, next_serial)),
        current: old.current.map(|token| issued(token, old.rotations)),
        replace_reason: old.replace_reason,
        retiring,
        pinned: Vec::new(),
        rotations: old.rotations,
        last_change: old.last_change,
    }
}

/// Also returns a record for each served task. Format 1 has none for a task that has yet to get its JWT.
pub fn task(old: format1::TaskRecord) -> (TaskRecord, Vec<(TokenRecord, Vec<ExtraFile>)>) {
    let format1::TaskRecord { boot, owner, dir, kind } = old;
    let mut tokens = Vec::new();
    let kind = match kind {
        format1::RunKind::Process(process) => RunKind::Process(process),
        format1::RunKind::Companion { served: specs } => {
            let served = specs.iter().map(|spec| spec.dir.task.clone()).collect();
            for spec in specs {
                let state = format1::TokenState::default();
                tokens.push(token(format1::TokenRecord { boot: boot.clone(), spec, state, spare_jwt: None }));
            }
            RunKind::Companion { served }
        }
    };
    (TaskRecord { boot, owner: owner.into(), dir, kind }, tokens)
}
