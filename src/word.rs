//! One name for a variant in JSON, tables, metrics and attributes.

pub fn word(variant: impl serde::Serialize) -> String {
    serde_json::to_value(variant).ok().and_then(|word| word.as_str().map(str::to_owned)).unwrap_or_default()
}
