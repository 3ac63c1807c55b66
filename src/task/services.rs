//! From a task's `service` blocks to what Consul is told.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::spec::Port;
use crate::config::{CheckKind, CheckOptions, ServiceOptions};
use crate::consul::{Check, Service};
use crate::state::Registration;

/// Each run has ids of its own, so that the clean-up after one cannot remove the services of the next.
pub fn services(
    run: &str,
    ports: &BTreeMap<String, Port>,
    blocks: &[ServiceOptions],
) -> Result<Vec<Registration>> {
    let mut registrations = Vec::new();
    for (index, block) in blocks.iter().enumerate() {
        let id = format!("keeper-{run}-{index}");
        let service =
            service(id, block, ports).with_context(|| format!("consul: service {:?}", &*block.name))?;
        registrations.push(Registration::of(serde_json::to_value(service)?));
    }
    Ok(registrations)
}

fn service(id: String, block: &ServiceOptions, ports: &BTreeMap<String, Port>) -> Result<Service> {
    let locate = |label: &str| -> Result<(String, u16)> {
        let label = label.trim();
        let known = ports.get(label);
        let number = known.map(|port| port.number).or(label.parse().ok());
        let number = number
            .with_context(|| format!("there is no port {label:?}; add it to the group's network block"))?;
        let address = block.address.as_deref().or(known.map(|port| &*port.address));
        Ok((address.unwrap_or_default().trim().to_owned(), number))
    };
    let (address, port) = locate(block.port.as_deref().unwrap_or("0"))?;
    let checks = block.check.iter().enumerate().map(|(index, options)| {
        let label = options
            .port
            .as_ref()
            .or(block.port.as_ref())
            .context("a check needs a port; set one on it or on the service")?;
        check(format!("{id}-{index}"), &block.name, options, locate(label)?)
    });
    let checks = checks.collect::<Result<_>>()?;
    Ok(Service {
        id,
        name: block.name.to_string(),
        address,
        port,
        tags: block.tags.clone(),
        meta: block.meta.clone(),
        checks,
    })
}

fn check(id: String, service: &str, options: &CheckOptions, (address, port): (String, u16)) -> Result<Check> {
    let target = match address.trim_matches(['[', ']']) {
        "" => format!("127.0.0.1:{port}"),
        v6 if v6.contains(':') => format!("[{v6}]:{port}"),
        host => format!("{host}:{port}"),
    };
    ensure!(
        !target.contains(['/', '@', '?', '#', ' ']),
        "{address:?} is not an address; give a host name or an IP address"
    );
    ensure!(options.interval >= Duration::from_secs(1), "a check's interval must be at least \"1s\"");
    let mut check = Check {
        id,
        name: options.name.clone().unwrap_or_else(|| format!("service: {service:?} check")),
        interval: format!("{}ms", options.interval.as_millis()),
        timeout: format!("{}ms", options.timeout.as_millis()),
        tls_skip_verify: options.tls_skip_verify,
        ..Check::default()
    };
    match options.r#type {
        CheckKind::Tcp => check.tcp = target,
        CheckKind::Http => {
            check.http =
                format!("{}://{target}/{}", options.scheme(), options.path.trim().trim_start_matches('/'));
            check.method = options.method.trim().to_uppercase();
        }
        CheckKind::Grpc => {
            check.grpc = match &options.grpc_service {
                Some(service) => format!("{target}/{}", service.trim()),
                None => target,
            };
            check.grpc_use_tls = options.grpc_use_tls;
        }
    }
    Ok(check)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value as Json, json};

    use super::*;
    use crate::config::Value;

    fn resolve(block: Json) -> Result<Service> {
        let ports = [("http".to_owned(), Port { address: "fd00::1".into(), number: 80 })].into();
        service("id".into(), &ServiceOptions::decode(&block).unwrap(), &ports)
    }

    #[test]
    fn a_check_goes_to_the_address_of_its_port_whatever_its_path() {
        let checks = json!([{"type": "HTTP", "path": "@elsewhere/up?x=1"}, {"type": "grpc", "port": "9", "grpc_service": "s"}]);
        let service = resolve(json!({"name": "web", "port": "http", "check": checks})).unwrap();
        assert_eq!((&*service.address, service.port), ("fd00::1", 80));
        assert_eq!(service.checks[0].http, "http://[fd00::1]:80/@elsewhere/up?x=1");
        assert_eq!(service.checks[1].grpc, "127.0.0.1:9/s");
    }

    #[test]
    fn an_unknown_port_is_named() {
        assert!(
            resolve(json!({"name": "web", "port": "htp"}))
                .unwrap_err()
                .to_string()
                .contains("no port \"htp\"")
        );
    }
}
