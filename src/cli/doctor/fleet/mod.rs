//! `doctor --cluster`: every node, allocation and job that read tokens can see. It changes nothing.

mod causes;
mod survey;

use std::path::Path;

use anyhow::Result;

use self::survey::Survey;
use super::findings::Findings;
use super::native;
use crate::cli::clients::Clients;
use crate::cli::output::Format;
use crate::nomad::Nomad;

pub async fn doctor(nomad: &Nomad, state_dir: &Path, format: Format) -> Result<bool> {
    let mut findings = Findings::new(format);
    let clients = Clients::new(state_dir).await?;
    let survey = Survey::take(nomad, &clients, &mut findings).await;
    let expiring =
        native::ExpiringMethods::ask(&mut findings, nomad.agent().await.ok().as_ref(), &clients).await;
    for cause in causes::find(&survey, &expiring) {
        findings.cause(cause.subject, cause.all_clear, cause.advice, cause.items);
    }
    findings.finish()
}
