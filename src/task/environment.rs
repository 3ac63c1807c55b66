//! The variables that a task's process starts with.

use anyhow::{Result, ensure};
use wildmatch::WildMatch;

use crate::sandbox::{Isolation, Plan};
use crate::state::Listen;
use crate::supervisor::Variables;
use crate::task_dir::{ENDPOINT_SOCKET, TOKEN_FILE, TOKEN_VARIABLES};

/// What Nomad keeps from a task that has a root of its own, although programs count on it.
const FROM_AGENT: [&str; 4] = ["LANG", "TZ", "CONSUL_HTTP_ADDR", "CONSUL_HTTP_SSL"];
const LONGEST_SOCKET_PATH: usize = 107;
pub const PATH: &str =
    "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/run/current-system/sw/bin";

/// `token` has the variables for a token that we keep, which may be none.
pub fn complete(
    mut env: Variables,
    plan: &Plan,
    token: Option<Variables>,
    endpoint: Option<&Listen>,
    denied: &[String],
) -> Result<Variables> {
    let agents = |name: &str| std::env::var(name).ok();
    let home = plan.home.to_string_lossy().into_owned();
    let tmp = if plan.isolation == Isolation::Full { "/tmp".into() } else { format!("{home}/tmp") };
    let user = &plan.user.name;
    for (name, value) in [("HOME", &home), ("TMPDIR", &tmp), ("USER", user), ("LOGNAME", user)] {
        // The job's own choice stands, but the agent's values do not fit the task.
        if env.get(name).is_none_or(|present| Some(present) == agents(name).as_ref()) {
            env.insert(name.into(), value.clone());
        }
    }
    env.entry("PATH".into()).or_insert_with(|| PATH.into());
    for (name, value) in FROM_AGENT.into_iter().filter_map(|name| Some((name, agents(name)?))) {
        env.entry(name.into()).or_insert(value);
    }
    let task_dir = if plan.isolation == Isolation::Full { "" } else { &home };
    if let Some(variables) = token {
        env.retain(|name, _| !TOKEN_VARIABLES.contains(&name.as_str()));
        env.extend(variables);
        env.insert("CONSUL_HTTP_TOKEN_FILE".into(), format!("{task_dir}/{TOKEN_FILE}"));
    }
    if let Some(listen) = endpoint {
        env.insert("CONSUL_HTTP_ADDR".into(), endpoint_address(listen, task_dir)?);
        env.remove("CONSUL_HTTP_SSL");
    }
    env.retain(|name, _| !is_denied(name, denied));
    Ok(env)
}

fn endpoint_address(listen: &Listen, task_dir: &str) -> Result<String> {
    if let Listen::Tcp { address, .. } = listen {
        return Ok(format!("http://{address}"));
    }
    let path = format!("{task_dir}/secrets/{ENDPOINT_SOCKET}");
    ensure!(
        path.len() <= LONGEST_SOCKET_PATH,
        "endpoint: {path:?} is too long for a socket; use a loopback address like \"127.0.0.1:18500\""
    );
    Ok(format!("unix://{path}"))
}

pub fn is_denied(name: &str, patterns: &[String]) -> bool {
    patterns.iter().any(|pattern| WildMatch::new(pattern.trim()).matches(name))
}
