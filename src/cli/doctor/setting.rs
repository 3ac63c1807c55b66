//! All that is known of the place where a group runs. The checks of a group are pure functions of this.

use super::acls::Acls;
use super::client::Client;
use super::consul::Datacenter;
use super::usage::KeptToken;
use crate::nomad::{AgentInfo, Node};
use crate::state::RELAY_HTTP_SOCKET;

const DEFAULT_METHOD: &str = "nomad-workloads";

pub type Version = [u32; 3];

pub struct Setting<'a> {
    oldest_client: Option<Version>,
    pub client_lacks_token: bool,
    /// `None` if it could not be found out.
    pub uses_relay: Option<bool>,
    /// The datacenter cannot do logins, and the relay has no `primary`.
    pub nomads_logins_fail: bool,
    /// The same, and the plugin has none.
    pub keepers_logins_fail: bool,
    /// Where Nomad logs in. Each method is `None` if the configuration that names it could not be read.
    pub task_method: Option<&'a str>,
    pub service_method: Option<&'a str>,
    plugins_method: Option<&'a str>,
    acls: Option<&'a Acls>,
}

impl<'a> Setting<'a> {
    pub fn of_client(client: &'a Client, datacenter: Datacenter, acls: Option<&'a Acls>) -> Self {
        let options = client.plugin.as_ref().map(|plugin| &plugin.options);
        let uses_relay = client
            .agent
            .as_ref()
            .map(|agent| agent.consul_socket().is_some_and(|path| path.ends_with(RELAY_HTTP_SOCKET)));
        let has_primary =
            uses_relay == Some(true) && options.is_some_and(|options| options.consul.primary.is_some());
        Self {
            oldest_client: client.versions.iter().filter_map(|text| version(text)).min(),
            client_lacks_token: client.agent.as_ref().is_some_and(|agent| !agent.has_consul_token()),
            uses_relay,
            nomads_logins_fail: datacenter == Datacenter::LacksReplication
                && uses_relay.is_some()
                && !has_primary,
            keepers_logins_fail: datacenter == Datacenter::LacksReplication
                && options.is_some_and(|options| options.consul.primary.is_none()),
            plugins_method: options.map(|options| &*options.consul.auth_method),
            ..Self::like(client.agent.as_ref(), acls)
        }
    }

    /// From the list of nodes alone. Nomad is taken to log in where `agent` does, and keeper at its default method.
    pub fn of_node(node: &Node, agent: Option<&'a AgentInfo>, acls: Option<&'a Acls>) -> Self {
        Self {
            oldest_client: version(&node.version),
            uses_relay: Some(node.has_relay()),
            plugins_method: Some(DEFAULT_METHOD),
            ..Self::like(agent, acls)
        }
    }

    fn like(agent: Option<&'a AgentInfo>, acls: Option<&'a Acls>) -> Self {
        Self {
            oldest_client: None,
            client_lacks_token: false,
            uses_relay: None,
            nomads_logins_fail: false,
            keepers_logins_fail: false,
            task_method: agent.map(AgentInfo::task_auth_method),
            service_method: agent.map(AgentInfo::service_auth_method),
            plugins_method: None,
            acls,
        }
    }

    pub fn predates(&self, release: Version) -> bool {
        self.oldest_client.is_some_and(|oldest| oldest < release)
    }

    /// Where keeper logs in for it.
    pub fn method_of<'b>(&'b self, token: &KeptToken<'b>) -> Option<&'b str> {
        token.auth_method().or(self.plugins_method)
    }

    pub fn makes_expiring_tokens(&self, method: Option<&str>) -> bool {
        self.acls.zip(method).is_some_and(|(acls, method)| acls.makes_expiring_tokens(method))
    }
}

pub fn version(text: &str) -> Option<Version> {
    let mut numbers = text.split(['.', '-', '+']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(version("1.9.7+ent") < version("1.10.0-beta.1") && version("1.9.7+ent") == Some([1, 9, 7]));
        assert_eq!(version("unknown"), None);
    }
}
