//! The plugin's `consul` block, completed from the variables that Consul's own client reads.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::config::{ConsulOptions, Name};
use crate::env::flag;
use crate::http::{Address, Tls};
use crate::secret::Secret;
use crate::state::Scope;

pub struct Settings {
    pub local: Address,
    pub grpc: Address,
    pub primary: Option<Address>,
    pub auth_method: String,
    pub primary_auth_method: Option<String>,
    pub basic_auth: Option<Secret>,
    pub scope: Scope,
}

/// Fills each option that is not set from its variable, so that the result needs no environment.
pub fn complete(options: &ConsulOptions, variable: impl Fn(&str) -> Option<String>) -> Result<ConsulOptions> {
    let path = |option: &Option<PathBuf>, name| option.clone().or_else(|| variable(name).map(PathBuf::from));
    let word = |option: &Option<Name>, name| match option {
        None => variable(name).map(|text| text.parse()).transpose().context(name),
        set => Ok(set.clone()),
    };
    let switch =
        |option: Option<bool>, name| option.map_or_else(|| flag(name, variable(name)), |on| Ok(Some(on)));
    let ssl = switch(options.ssl, "CONSUL_HTTP_SSL")?;
    // Whoever names a certificate in the block does not mean to send JWTs in the clear.
    let names_certificate =
        options.ca_file.is_some() || options.ca_path.is_some() || options.cert_file.is_some();
    let address =
        options.address.clone().or_else(|| variable("CONSUL_HTTP_ADDR")).unwrap_or("127.0.0.1:8500".into());
    Ok(ConsulOptions {
        ssl: Some(ssl.unwrap_or(names_certificate && !address.contains("://"))),
        address: Some(address),
        verify_ssl: switch(options.verify_ssl, "CONSUL_HTTP_SSL_VERIFY")?,
        ca_file: path(&options.ca_file, "CONSUL_CACERT"),
        ca_path: path(&options.ca_path, "CONSUL_CAPATH"),
        cert_file: path(&options.cert_file, "CONSUL_CLIENT_CERT"),
        key_file: path(&options.key_file, "CONSUL_CLIENT_KEY"),
        grpc_address: options.grpc_address.clone().or_else(|| variable("CONSUL_GRPC_ADDR")),
        grpc_ca_file: path(&options.grpc_ca_file, "CONSUL_GRPC_CACERT"),
        tls_server_name: word(&options.tls_server_name, "CONSUL_TLS_SERVER_NAME")?,
        auth: options.auth.clone().or_else(|| variable("CONSUL_HTTP_AUTH")),
        namespace: word(&options.namespace, "CONSUL_NAMESPACE")?,
        partition: word(&options.partition, "CONSUL_PARTITION")?,
        ..options.clone()
    })
}

impl Settings {
    pub fn resolve(options: &ConsulOptions, variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let options = complete(options, variable)?;
        let text = |name: &Option<Name>| name.as_deref().map(str::to_owned);
        let tls = |server_name| {
            let ConsulOptions { ca_file, ca_path, cert_file, key_file, verify_ssl, .. } = options.clone();
            Tls { ca_file, ca_path, cert_file, key_file, server_name, skip_verify: verify_ssl == Some(false) }
        };
        let parse =
            |address: &str, server_name, use_tls| Address::new(address, 8500, use_tls, tls(server_name));
        let (address, ssl) = (options.address.as_deref().unwrap_or_default(), options.ssl == Some(true));
        let primary = options.primary.as_ref().map(|primary| {
            // With no scheme of its own, the way to the primary is as well protected as the local one.
            let use_tls = !primary.address.contains("://")
                && (ssl || address.trim().to_lowercase().starts_with("https:"));
            parse(&primary.address, text(&primary.tls_server_name), use_tls).context("consul: primary")
        });
        let grpc_address = options.grpc_address.as_deref().unwrap_or("127.0.0.1:8502");
        let mut grpc_tls = tls(text(&options.tls_server_name));
        if options.grpc_ca_file.is_some() {
            grpc_tls.ca_file = options.grpc_ca_file.clone();
            grpc_tls.ca_path = None;
        }
        let grpc = Address::new(grpc_address, 8502, options.grpc_ca_file.is_some(), grpc_tls);
        Ok(Self {
            grpc: grpc.context("consul: grpc_address")?,
            local: parse(address, text(&options.tls_server_name), ssl).context("consul")?,
            primary: primary.transpose()?,
            auth_method: options.auth_method.to_string(),
            primary_auth_method: options.primary.as_ref().and_then(|primary| text(&primary.auth_method)),
            basic_auth: options.auth.clone().map(Secret::new),
            scope: Scope { ns: text(&options.namespace), partition: text(&options.partition) },
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::Value;

    fn url(block: serde_json::Value, variables: &[(&str, &str)]) -> String {
        let variable =
            |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
        Settings::resolve(&ConsulOptions::decode(&block).unwrap(), variable).unwrap().local.url(&[]).into()
    }

    #[test]
    fn an_option_beats_a_variable_which_beats_the_default() {
        let variables = [("CONSUL_HTTP_ADDR", "b:2"), ("CONSUL_HTTP_SSL", "1")];
        assert_eq!(url(json!({}), &[]), "http://127.0.0.1:8500/v1");
        assert_eq!(url(json!({}), &variables), "https://b:2/v1");
        assert_eq!(url(json!({"address": "a:1", "ssl": false}), &variables), "http://a:1/v1");
    }

    #[test]
    fn naming_a_certificate_turns_tls_on() {
        assert_eq!(url(json!({"address": "a:1", "ca_file": "/ca.pem"}), &[]), "https://a:1/v1");
    }
}
