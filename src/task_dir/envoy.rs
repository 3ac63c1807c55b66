//! The token inside the bootstrap file that Nomad makes for a Connect proxy or gateway.

use std::ops::Range;

use anyhow::{Context, Result};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::dir::{Dir, Ownership};
use crate::state::TaskDir;

const BOOTSTRAP: &str = "secrets/envoy_bootstrap.json";
const LARGEST_BOOTSTRAP: usize = 512 * 1024;

/// `None` if the task is no proxy; otherwise whether its bootstrap holds a token.
pub fn proxy_token(task: &TaskDir) -> Result<Option<bool>> {
    let Some((json, _)) = task.open()?.read(BOOTSTRAP, LARGEST_BOOTSTRAP)? else { return Ok(None) };
    let has_token = token_span(&json)?.len() > r#""""#.len();
    Ok(Some(has_token))
}

pub(super) fn put_token(dir: &Dir, token: &str, ownership: Ownership) -> Result<()> {
    let (json, _) = dir
        .read(BOOTSTRAP, LARGEST_BOOTSTRAP)?
        .context("the Envoy bootstrap file is gone; restart the task")?;
    dir.put(BOOTSTRAP, &with_token(json, token)?, ownership)
}

fn with_token(mut json: Vec<u8>, token: &str) -> Result<Vec<u8>> {
    json.splice(token_span(&json)?, serde_json::to_vec(token)?);
    Ok(json)
}

/// Where the token's JSON string is, so that no other byte need change.
fn token_span(json: &[u8]) -> Result<Range<usize>> {
    #[derive(Deserialize)]
    struct Header<'a> {
        key: String,
        #[serde(borrow)]
        value: &'a RawValue,
    }
    fn member<'a>(object: &'a RawValue, name: &str) -> Option<&'a RawValue> {
        serde_json::from_str::<std::collections::HashMap<String, &RawValue>>(object.get()).ok()?.remove(name)
    }

    let find = || {
        let mut object: &RawValue = serde_json::from_slice(json).ok()?;
        for name in ["dynamic_resources", "ads_config", "grpc_services", "initial_metadata"] {
            object = member(object, name)?;
        }
        let headers: Vec<Header> = serde_json::from_str(object.get()).ok()?;
        let value = headers.iter().find(|header| header.key == "x-consul-token")?.value.get();
        // `value` borrows from `json`, so the distance between their addresses is its offset.
        let start = value.as_ptr().addr() - json.as_ptr().addr();
        Some(start..start + value.len())
    };
    find().with_context(|| {
        format!(
            "{BOOTSTRAP} has no x-consul-token where Consul puts it; remove any custom bootstrap template"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_token_changes() {
        let bootstrap = |token: &str| {
            format!(
                r#"{{ "note": {{"key": "x-consul-token", "value": ""}}, "n": 1.10,
                "dynamic_resources": {{"ads_config": {{"grpc_services": {{"initial_metadata": [
                  {{"key": "other", "value": ""}}, {{ "value":  "{token}" , "key": "x-consul-token" }}]}}}}}}}}"#
            )
        };
        for old in ["", "old"] {
            assert_eq!(with_token(bootstrap(old).into(), "new").unwrap(), bootstrap("new").as_bytes());
        }
        assert!(with_token(b"{}".into(), "new").is_err());
    }
}
