//! A task's `resolv.conf`: the host's, or one made from the group's `dns` block.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::{Result, ensure};

pub(super) const RESOLV_CONF: &str = "/etc/resolv.conf";
/// Where systemd-resolved lists the servers that it asks itself.
pub(super) const UPSTREAM_RESOLV_CONF: &str = "/run/systemd/resolve/resolv.conf";

/// The host's file that suits a task. From a network of its own, it cannot reach the host's loopback.
pub(super) fn host_resolv_conf(has_own_network: bool) -> &'static Path {
    if has_own_network && Path::new(UPSTREAM_RESOLV_CONF).exists() {
        let conf = fs::read_to_string(RESOLV_CONF).unwrap_or_default();
        let mut servers = conf.lines().filter_map(|line| line.strip_prefix("nameserver"));
        if servers.all(|server| server.trim().parse::<IpAddr>().is_ok_and(|address| address.is_loopback())) {
            return Path::new(UPSTREAM_RESOLV_CONF);
        }
    }
    Path::new(RESOLV_CONF)
}

#[derive(Clone, Debug, Default)]
pub struct Dns {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

impl Dns {
    /// What the job leaves out stays as on the host.
    pub(super) fn resolv_conf(&self, host: &str) -> Result<String> {
        let mut conf = String::new();
        for (keyword, words) in
            [("nameserver", &self.servers), ("search", &self.searches), ("options", &self.options)]
        {
            let words: Vec<_> = words.iter().map(|word| word.trim()).collect();
            ensure!(
                !words.concat().contains(char::is_whitespace),
                "give the group's dns block one word in each entry"
            );
            if words.is_empty() {
                for line in host.lines().filter(|line| line.starts_with(keyword)) {
                    conf += &format!("{line}\n");
                }
            } else if keyword == "nameserver" {
                for server in words {
                    conf += &format!("{keyword} {server}\n");
                }
            } else {
                conf += &format!("{keyword} {}\n", words.join(" "));
            }
        }
        Ok(conf)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_groups_dns_settings_replace_only_what_they_name() {
        let host = "nameserver 10.0.0.1\nsearch corp\noptions ndots:1\n";
        let dns = Dns { servers: vec!["10.0.0.2".into(), "10.0.0.3\n".into()], ..Dns::default() };
        assert_eq!(
            dns.resolv_conf(host).unwrap(),
            "nameserver 10.0.0.2\nnameserver 10.0.0.3\nsearch corp\noptions ndots:1\n"
        );
    }

    #[test]
    fn an_entry_cannot_add_a_line() {
        let dns = Dns { searches: vec!["a\nnameserver 10.0.0.4".into()], ..Dns::default() };
        assert!(dns.resolv_conf("").is_err());
    }
}
