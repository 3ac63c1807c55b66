//! The commands that an operator runs.

mod catalog;
mod clients;
mod doctor;
mod install;
mod output;
mod rotate;
mod setup;
mod status;
mod sweep;
mod typed;
mod validate;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::output::Format;
use crate::BINARY;
use crate::daemon::Trial;

/// A Nomad task driver that gives each task its own Consul token and keeps it working.
///
/// Nomad starts this file by itself, from its plugin_dir. The commands are for operators.
/// They exit with 1 if they fail or `doctor` finds a fault, and with 2 for a wrong command line.
#[derive(Parser)]
#[command(name = BINARY, arg_required_else_help = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Create or update Consul's auth method for Nomad, and print the blocks for Nomad's agents
    ///
    /// It reaches Consul by the CONSUL_* variables, and is safe to run again.
    Setup {
        #[command(flatten)]
        args: setup::SetupArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        format: Format,
    },
    /// List this node's tasks and the state of their tokens
    Status {
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Replace tokens now, and wait until their tasks are told
    Rotate {
        #[command(flatten)]
        args: rotate::RotateArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Check this node, an allocation, a job file or the whole cluster, and say what to fix
    Doctor {
        #[command(flatten)]
        args: doctor::DoctorArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        format: Format,
    },
    /// List, or delete, keeper's tokens that no task holds any longer, and services whose allocation is over
    ///
    /// It reaches Consul and Nomad by the CONSUL_* and NOMAD_* variables. On a node it also asks the
    /// daemon, to find old tokens of running tasks that a snapshot restore has revived.
    Sweep {
        #[command(flatten)]
        args: sweep::SweepArgs,
        #[command(flatten)]
        node: NodeArgs,
        #[command(flatten)]
        format: Format,
    },
    /// Put this binary into Nomad's plugin_dir, as a first install or as an upgrade under running tasks
    Install {
        /// The agent's plugin_dir
        #[arg(long, value_name = "DIR")]
        plugin_dir: PathBuf,
        #[command(flatten)]
        node: NodeArgs,
    },
    /// Check the plugin's options in a Nomad agent's configuration, before you restart the agent
    Validate {
        /// The files and directories that the agent gets with -config
        #[arg(value_name = "PATH", required = true)]
        paths: Vec<PathBuf>,
    },
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// The trial that a running daemon puts its successor to
    #[command(hide = true)]
    Check,
}

#[derive(Args)]
struct NodeArgs {
    /// The plugin's state_dir
    #[arg(long, value_name = "DIR", env = "KEEPER_STATE_DIR", default_value_os_t = crate::config::default_state_dir())]
    state_dir: PathBuf,
}

pub async fn run(version: &'static str) -> Result<ExitCode> {
    let cli = Cli::from_arg_matches(&Cli::command().version(version).get_matches())?;
    let succeeded = match cli.command {
        Command::Status { node, format } => status::status(&node.state_dir, format).await?,
        Command::Rotate { args, node, format } => rotate::rotate(&node.state_dir, args, format).await?,
        Command::Setup { args, node, format } => setup::setup(&node.state_dir, args, format).await?,
        Command::Validate { paths } => {
            validate::validate(&paths)?;
            true
        }
        Command::Doctor { args, node, format } => doctor::doctor(&node.state_dir, args, format).await?,
        Command::Sweep { args, node, format } => sweep::sweep(&node.state_dir, args, format).await?,
        Command::Install { plugin_dir, node } => {
            install::install(&plugin_dir, node.state_dir).await?;
            true
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), BINARY, &mut script);
            output::print(String::from_utf8(script)?.trim_end());
            true
        }
        Command::Check => {
            output::print(format!("{BINARY} {version}"));
            serde_json::from_reader::<_, Trial>(std::io::stdin())?.pass()?;
            true
        }
    };
    Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
