//! `setup`: from an empty Consul to the blocks that the Nomad agents need.

mod acl;
mod blocks;

pub use acl::{TASKS_POLICY, TASKS_RULES};

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use jiff::SignedDuration;
use serde::Serialize;
use serde_json::Value as Json;

use self::acl::{Acl, MethodChoice};
use self::blocks::{Blocks, Primary};
use super::clients::operator_token;
use super::output::{Format, plain, print, print_json, progress};
use crate::config::{ConsulOptions, Name, decode};
use crate::consul::{self, Consul, Login, Settings, UNSIGNED_JWT};
use crate::env::variable;
use crate::fault::Cause;
use crate::nomad::Nomad;
use crate::secret::Secret;
use crate::state::Owner;

#[derive(clap::Args)]
pub struct SetupArgs {
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The auth method to create or update
    #[arg(long, value_name = "NAME", default_value = "nomad-workloads")]
    auth_method: Name,
    /// Where Consul's servers fetch Nomad's keys [default for a new method: at NOMAD_ADDR]
    #[arg(long, value_name = "URL")]
    jwks_url: Option<String>,
    /// The CA of the certificate at that URL [default for a new method: NOMAD_CACERT]
    #[arg(long, value_name = "FILE")]
    jwks_ca_file: Option<PathBuf>,
    /// Tokens expire after this time, from 1m to 24h; 0s for never [default for a new method: never]
    #[arg(long, value_name = "DURATION")]
    max_token_ttl: Option<SignedDuration>,
    /// In a secondary datacenter without token replication: a Consul agent of the primary
    #[arg(long, value_name = "ADDRESS")]
    primary_address: Option<String>,
}

#[derive(Serialize)]
struct Outcome {
    steps: Vec<String>,
    /// Why logins would fail as things stand.
    fault: Option<String>,
    server_config: String,
    client_config: String,
}

pub async fn setup(state_dir: &Path, args: SetupArgs, format: Format) -> Result<bool> {
    let operator = operator_token()?.context("set CONSUL_HTTP_TOKEN to a token with acl:write")?;
    let options = consul::complete(&decode::<ConsulOptions>([])?, variable)?;
    let working = progress("Setting Consul up...");
    let local = Consul::new(Settings::resolve(&options, variable)?);
    let primary = find_primary(&local, &operator, &args).await?;

    // Without token replication, the method has to be in the primary.
    let mut method = choose_method(&args)?;
    let mut consul = local;
    if let Some(Primary { address, auth_method }) = &primary {
        let at_primary = ConsulOptions { address: Some(address.clone()), ..options.clone() };
        consul = Consul::new(Settings::resolve(&at_primary, variable)?);
        method.name = auth_method.clone();
        method.makes_global_tokens = true;
    }
    let mut acl = Acl::new(&consul.local().agent, &operator, args.dry_run);
    let client_token = match acl.set_up(&method).await {
        Ok(token) => token,
        Err(error) => {
            acl.steps.iter().for_each(|step| eprintln!("{}", plain(step)));
            return Err(error).context("the set-up is not finished; mend this, and run it again");
        }
    };
    let fault = if args.dry_run { None } else { try_keys(&consul, &method.name).await };
    drop(working);

    let blocks =
        Blocks { state_dir, consul: &options, auth_method: &args.auth_method, client_token, primary };
    let outcome = Outcome {
        steps: acl.steps,
        fault,
        server_config: blocks::SERVER.into(),
        client_config: blocks.client()?,
    };
    if format.json {
        print_json(&outcome)?;
    } else {
        show(&outcome);
    }
    Ok(outcome.fault.is_none())
}

/// `None` if this datacenter can do logins itself.
async fn find_primary(local: &Consul, operator: &Secret, args: &SetupArgs) -> Result<Option<Primary>> {
    let agent = &local.local().agent;
    let replication = agent.replication().await?;
    if !replication.enabled || replication.replication_type != "policies" {
        ensure!(
            args.primary_address.is_none(),
            "this datacenter can do logins itself: remove --primary-address"
        );
        return Ok(None);
    }
    let Some(address) = &args.primary_address else {
        bail!(
            "this Consul datacenter cannot do logins: set acl.enable_token_replication and a replication token on \
             its servers, or add --primary-address with an agent of the primary datacenter {:?}",
            replication.source_datacenter
        );
    };
    // The primary's own Nomad has other keys, so this datacenter gets a method of its own there.
    let about: Json = agent.get(&["agent", "self"], Some(operator)).await?;
    let datacenter = about["Config"]["Datacenter"].as_str().context("Consul does not name its datacenter")?;
    Ok(Some(Primary {
        address: address.trim().into(),
        auth_method: format!("{}-{datacenter}", args.auth_method),
    }))
}

fn choose_method(args: &SetupArgs) -> Result<MethodChoice> {
    let is_allowed = |ttl: SignedDuration| ttl.is_zero() || (60..=24 * 3600).contains(&ttl.as_secs());
    ensure!(args.max_token_ttl.is_none_or(is_allowed), "give --max-token-ttl a time from 1m to 24h, or 0s");
    let jwks_url = args.jwks_url.as_deref().map(str::trim);
    ensure!(
        jwks_url.is_none_or(|url| url.starts_with("http://") || url.starts_with("https://")),
        "give --jwks-url a whole URL, like https://nomad.example:4646/.well-known/jwks.json"
    );
    let read = |path: &Path| std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"));
    Ok(MethodChoice {
        name: args.auth_method.to_string(),
        jwks_url: jwks_url.map(Into::into),
        jwks_ca: args.jwks_ca_file.as_deref().map(read).transpose()?,
        default_jwks_url: Nomad::from_environment()?.jwks_url(),
        default_jwks_ca: variable("NOMAD_CACERT").map(|path| read(path.as_ref())).transpose()?,
        max_token_ttl: args.max_token_ttl,
        makes_global_tokens: false,
    })
}

async fn try_keys(consul: &Consul, method: &str) -> Option<String> {
    let (jwt, owner) = (Secret::new(UNSIGNED_JWT), Owner::default());
    let fault = consul.login(Login::new(&jwt, Some(method), &owner)).await.err()?.fault;
    match fault.cause {
        Cause::Jwt => None,
        Cause::Jwks => {
            Some(format!("{fault}. Start Nomad, or run this again with --jwks-url and --jwks-ca-file"))
        }
        _ => Some(fault.message),
    }
}

fn show(Outcome { steps, fault, server_config, client_config }: &Outcome) {
    for step in steps {
        print(plain(step));
    }
    print(format!("\n# Add this on each Nomad server, and restart them one by one:\n\n{server_config}"));
    print(format!(
        "# Install the plugin on each Nomad client, drain it, add this, and restart it:\n\n{client_config}"
    ));
    if let Some(fault) = fault {
        print(plain(&format!("Logins would fail: {fault}")));
    }
}
