//! Declaring options, and decoding what Nomad sends for them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail};
use serde_json::Value as Json;

/// How an option is written in HCL.
pub enum Shape {
    /// An attribute, with its HCL type.
    Attribute(String),
    Block(Vec<Field>),
    Blocks(Vec<Field>),
}

pub struct Field {
    pub name: &'static str,
    pub shape: Shape,
    #[cfg(test)]
    pub default: Option<&'static str>,
    #[cfg(test)]
    pub doc: &'static str,
}

/// A type that an option can have.
pub trait Value: Sized {
    fn shape() -> Shape {
        Shape::Attribute("string".into())
    }

    /// Nomad sends null for whatever was left unset.
    fn decode(raw: &Json) -> Result<Self>;
}

/// Decodes Nomad's msgpack form of a `config` block.
pub fn decode<T: Value>(msgpack: impl AsRef<[u8]>) -> Result<T> {
    let raw = match msgpack.as_ref() {
        [] => Json::Null,
        bytes => rmp_serde::from_slice(bytes).context("Nomad sent a config that is not msgpack")?,
    };
    // It can be 16 MiB, and the next step makes another copy.
    drop(msgpack);
    T::decode(&raw)
}

/// Declares a block. A default follows `=`, written as a user would write it.
macro_rules! options {
    ($(#[$meta:meta])* pub struct $block:ident {
        $($(#[doc = $doc:literal])+ $field:ident: $type:ty $(= $default:literal)?,)+
    }) => {
        $(#[$meta])*
        #[derive(Clone, Debug)]
        pub struct $block {
            $($(#[doc = $doc])+ pub $field: $type,)+
        }

        impl $crate::config::Value for $block {
            fn shape() -> $crate::config::Shape {
                $crate::config::Shape::Block(vec![$($crate::config::Field {
                    name: stringify!($field).trim_start_matches("r#"),
                    shape: <$type as $crate::config::Value>::shape(),
                    #[cfg(test)]
                    default: None$(.or(Some(stringify!($default))))?,
                    #[cfg(test)]
                    doc: concat!($($doc),+),
                },)+])
            }

            fn decode(raw: &serde_json::Value) -> anyhow::Result<Self> {
                Ok(Self {
                    $($field: $crate::config::schema::field(
                        raw,
                        stringify!($field).trim_start_matches("r#"),
                        None$(.or(Some(serde_json::Value::from($default))))?,
                    )?,)+
                })
            }
        }
    };
}

/// Declares an option that takes one of a few words, in any case.
macro_rules! choice {
    ($(#[$meta:meta])* pub enum $name:ident { $($variant:ident = $word:literal),+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name { $($variant),+ }

        impl $crate::config::Value for $name {
            fn decode(raw: &serde_json::Value) -> anyhow::Result<Self> {
                match $crate::config::schema::text(raw)?.to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)+
                    other => anyhow::bail!("{other:?} is not known; use one of {}", stringify!($($word),+)),
                }
            }
        }
    };
}

pub(super) use {choice, options};

pub(super) fn field<T: Value>(block: &Json, name: &'static str, default: Option<Json>) -> Result<T> {
    let raw = match (&block[name], &default) {
        (Json::Null, Some(default)) => default,
        (raw, _) => raw,
    };
    T::decode(raw).context(name)
}

/// A word-like string, without the blanks and newline that `file()` and heredocs leave around it.
pub(super) fn text(raw: &Json) -> Result<&str> {
    raw.as_str().map(str::trim).ok_or_else(|| expected("a string", raw))
}

fn expected(what: &str, raw: &Json) -> anyhow::Error {
    match raw {
        Json::Null => anyhow!("this option is required; set it to {what}"),
        other => anyhow!("{other} is not {what}"),
    }
}

impl Value for String {
    fn decode(raw: &Json) -> Result<Self> {
        match raw.as_str() {
            Some(text) if text.contains('\0') => bail!("remove the NUL character"),
            Some(text) => Ok(text.to_owned()),
            None => Err(expected("a string", raw)),
        }
    }
}

impl Value for bool {
    fn shape() -> Shape {
        Shape::Attribute("bool".into())
    }

    fn decode(raw: &Json) -> Result<Self> {
        raw.as_bool().ok_or_else(|| expected("true or false", raw))
    }
}

macro_rules! whole_numbers {
    ($($type:ty: $what:literal),+) => {$(
        impl Value for $type {
            fn shape() -> Shape {
                Shape::Attribute("number".into())
            }

            fn decode(raw: &Json) -> Result<Self> {
                serde::Deserialize::deserialize(raw).map_err(|_| expected($what, raw))
            }
        }
    )+};
}

whole_numbers!(i32: "a whole number", u32: "a whole number from 0", std::num::NonZeroU32: "a whole number from 1");

impl<T: Value> Value for Option<T> {
    fn shape() -> Shape {
        T::shape()
    }

    fn decode(raw: &Json) -> Result<Self> {
        if raw.is_null() { Ok(None) } else { T::decode(raw).map(Some) }
    }
}

impl<T: Value> Value for Vec<T> {
    fn shape() -> Shape {
        match T::shape() {
            Shape::Attribute(item) => Shape::Attribute(format!("list({item})")),
            Shape::Block(fields) | Shape::Blocks(fields) => Shape::Blocks(fields),
        }
    }

    fn decode(raw: &Json) -> Result<Self> {
        raw.as_array().into_iter().flatten().map(T::decode).collect()
    }
}

/// Nomad turns both `meta { }` and `meta = { }` into a list of maps.
impl Value for BTreeMap<String, String> {
    fn shape() -> Shape {
        Shape::Attribute("list(map(string))".into())
    }

    fn decode(raw: &Json) -> Result<Self> {
        let entries = raw.as_array().into_iter().flatten().filter_map(Json::as_object).flatten();
        entries.map(|(key, value)| Ok((key.clone(), String::decode(value)?))).collect()
    }
}

/// A Markdown table for the block `T`, followed by one for each block inside it.
#[cfg(test)]
pub fn reference<T: Value>(title: &str) -> String {
    use std::fmt::Write;

    fn tables(path: &str, shape: &Shape, page: &mut String) {
        let (Shape::Block(fields) | Shape::Blocks(fields)) = shape else { return };
        let _ = write!(page, "\n## `{path}`\n\n| Option | Type | Default | Meaning |\n|---|---|---|---|\n");
        for Field { name, shape, default, doc } in fields {
            let kind = match shape {
                Shape::Attribute(kind) => kind,
                Shape::Block(_) => "block",
                Shape::Blocks(_) => "block, repeatable",
            };
            let default = default.map(|value| format!("`{value}`")).unwrap_or_default();
            let _ = writeln!(page, "| `{name}` | {kind} | {default} | {} |", doc.trim());
        }
        for field in fields {
            tables(&format!("{path}.{}", field.name), &field.shape, page);
        }
    }

    let mut page =
        format!("# {title}\n\nGenerated from `src/config`; `UPDATE_SPEC=1 cargo test --lib` rewrites it.\n");
    tables("config", &T::shape(), &mut page);
    page
}
