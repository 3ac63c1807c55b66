//! Environment variables, read as HashiCorp's clients read them.

use anyhow::{Result, bail};

/// A variable of the agent's or the operator's environment. An empty one counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// Reads a true-or-false variable in Go's spellings. Anything else is an error, never a silent "off".
pub fn flag(name: &str, value: Option<String>) -> Result<Option<bool>> {
    match value.map(|value| value.to_lowercase()).as_deref() {
        None => Ok(None),
        Some("1" | "t" | "true") => Ok(Some(true)),
        Some("0" | "f" | "false") => Ok(Some(false)),
        Some(other) => bail!("{name} is {other:?}; set it to true or false"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_garbled_flag_is_an_error() {
        assert!(flag("CONSUL_HTTP_SSL_VERIFY", Some("yes please".into())).is_err());
    }
}
