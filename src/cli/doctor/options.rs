//! Putting a task's `config` through the driver's own checks, without starting it.

use anyhow::{Context, Result};
use serde_json::Value as Json;

use crate::config::{Field, Shape, TaskOptions, Value};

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

/// A job has each block in a list, and its values as they were typed. Nomad converts them by the schema.
fn as_nomad_sends(shape: &Shape, typed: &Json) -> Result<Json> {
    let blocks = match typed {
        Json::Array(blocks) => blocks.as_slice(),
        one => std::slice::from_ref(one),
    };
    Ok(match shape {
        Shape::Attribute(kind) => converted(kind, typed),
        Shape::Block(fields) => match blocks.first() {
            Some(first) => block(fields, first)?,
            None => Json::Null,
        },
        Shape::Blocks(fields) => blocks.iter().map(|one| block(fields, one)).collect::<Result<_>>()?,
    })
}

fn block(fields: &[Field], typed: &Json) -> Result<Json> {
    let member = |(name, value): (&String, &Json)| {
        let field = fields.iter().find(|field| field.name == name);
        let field = field.with_context(|| format!("there is no option {name:?}; correct or remove it"))?;
        Ok((name.clone(), as_nomad_sends(&field.shape, value).context(field.name)?))
    };
    typed.as_object().into_iter().flatten().map(member).collect()
}

fn converted(kind: &str, typed: &Json) -> Json {
    match typed {
        Json::Array(items) => items.iter().map(|item| converted(kind, item)).collect(),
        Json::Object(map) => map.iter().map(|(key, item)| (key, converted(kind, item))).collect(),
        Json::Number(_) | Json::Bool(_) if kind.contains("string") => typed.to_string().into(),
        Json::String(text) if !kind.contains("string") => text.parse().unwrap_or_else(|_| typed.clone()),
        _ => typed.clone(),
    }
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
