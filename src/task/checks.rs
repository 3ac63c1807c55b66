//! The checks of a start that need no allocation, for `doctor`. Each is the function that the start calls.

use std::path::Path;

use anyhow::Result;

use super::spec::Port;
use super::{environment, services, token_spec};
use crate::config::{PluginOptions, TaskOptions};
use crate::sandbox::{self, Isolation, User};

/// A task of a job file, on a node with these options.
pub struct StartChecks<'a> {
    pub options: &'a TaskOptions,
    pub user: &'a str,
    pub port_labels: Vec<&'a str>,
    /// `None` if the allocation's own files could hold the program.
    pub program: Option<&'a str>,
    pub grants: &'a PluginOptions,
    pub isolation: Isolation,
}

impl StartChecks<'_> {
    /// What follows from the options alone.
    pub fn run_anywhere(&self) -> Result<()> {
        if matches!(self.user.trim(), "root" | "0") {
            User::root().check_granted(self.user.trim(), self.grants)?;
        }
        let programs = sandbox::check_grants(self.options, self.grants, self.isolation)?;
        if let Some(token) = &self.options.consul {
            token_spec::check_endpoint(token, self.grants)?;
            let any_port = || Port { address: "127.0.0.1".into(), number: 1 };
            let ports = self.port_labels.iter().map(|label| ((*label).to_owned(), any_port())).collect();
            services::services("", &ports, &token.service)?;
        }
        match self.program.map(Path::new) {
            Some(program) if program.is_absolute() => programs.check_grant(program),
            _ => Ok(()),
        }
    }

    /// What depends on this node's accounts and files. The caller must be the agent's user.
    pub async fn run_on_node(&self, allocations: Option<&Path>, state_dir: &Path) -> Result<()> {
        let account = User::look_up(self.user).await?;
        if let Some(account) = &account {
            account.check_possible()?;
            if User::of_agent_without_root().is_none() {
                account.check_granted(self.user.trim(), self.grants)?;
            }
        }
        let programs = sandbox::check_grants(self.options, self.grants, self.isolation)?;
        if self.isolation != Isolation::Off {
            let hidden = sandbox::hidden_dirs(allocations, state_dir);
            for unveil in self.grants.unveil_paths.iter().chain(&self.options.unveil) {
                sandbox::check_unveil(unveil, self.isolation, self.grants, &hidden)?;
            }
        }
        let user = account.or_else(User::of_agent_without_root);
        match self.program {
            Some(program) if program.starts_with('/') => programs.check(program.as_ref(), user.as_ref()),
            Some(name) => programs.check(&sandbox::find_on_path(name, environment::PATH)?, user.as_ref()),
            None => Ok(()),
        }
    }
}
