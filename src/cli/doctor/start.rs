//! Putting a task's `config` through the driver's own checks, without starting it.

use anyhow::Result;
use serde_json::Value as Json;

use crate::cli::typed::as_nomad_sends;
use crate::config::{TaskOptions, Value};

pub fn refusal(config: &Json) -> Option<String> {
    let error = check(config).err()?;
    let refusal = format!("{error:#}");
    // What a variable stands for is known only on the node, so a refusal that quotes one may be wrong.
    if refusal.contains("${") { None } else { Some(refusal) }
}

fn check(config: &Json) -> Result<()> {
    let sent = as_nomad_sends(&TaskOptions::shape(), config)?;
    TaskOptions::decode(&sent)?.role()?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_the_driver_would_refuse_is_reported() {
        let with =
            |consul| refusal(&json!({"command": "x", "args": [1], "oom_score_adj": "5", "consul": [consul]}));
        assert_eq!(with(json!({"service": [{"name": "a", "port": 80, "meta": [{"n": 1}]}]})), None);
        assert_eq!(with(json!({"splay": "${meta.splay}"})), None);
        assert!(with(json!({"change_mode": "signal"})).unwrap().contains("add change_signal"));
        assert!(with(json!({"spaly": "1s"})).unwrap().contains("consul: there is no option \"spaly\""));
    }
}
