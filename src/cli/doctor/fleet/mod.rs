//! `doctor --cluster`: every node, allocation and job that read tokens can see. It changes nothing.

mod causes;
mod survey;

use std::path::Path;

use anyhow::Result;

use self::survey::Survey;
use super::acls::Acls;
use super::consul::Datacenter;
use super::findings::Findings;
use crate::cli::clients::Clients;
use crate::cli::output::Format;
use crate::nomad::Nomad;

pub async fn doctor(nomad: &Nomad, state_dir: &Path, format: Format) -> Result<bool> {
    let mut findings = Findings::new(format);
    let clients = Clients::new(state_dir).await?;
    let survey = Survey::take(nomad, &clients, &mut findings).await;
    let acls = Acls::ask(&mut findings, &clients, Datacenter::DoesLogins).await;
    let agent = findings.unless_hidden("nomad", nomad.agent().await);
    for cause in causes::find(&survey, agent.as_ref(), acls.as_ref()) {
        findings.cause(cause.subject, cause.all_clear, cause.advice, cause.items);
    }
    findings.finish()
}
