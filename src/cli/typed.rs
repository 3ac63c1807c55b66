//! From options as they are typed in HCL to what Nomad sends a driver.

use anyhow::{Context, Result};
use serde_json::Value as Json;

use crate::config::{Field, Shape};

/// A block may be in a list, and its values are as they were typed. Nomad converts them by the schema.
pub fn as_nomad_sends(shape: &Shape, typed: &Json) -> Result<Json> {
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
