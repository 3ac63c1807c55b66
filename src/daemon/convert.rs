//! Between Nomad's wire types and ours.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use prost::Message;
use tonic::{Code, Status};

use crate::config::{self, Field, Shape, Value};
use crate::sandbox::{Dns, Limits, Volume};
use crate::state::Owner;
use crate::supervisor::Exit;
use crate::task::{Port, Spec, StartError};
use crate::task_dir::TaskDir;
use crate::wire::driver::{ExitResult, Mount, TaskConfig, TaskHandle, TaskState};
use crate::wire::hclspec::{self, spec::Block};
use crate::wire::{google, structs};

/// Defaults and required options are left to our own decoding, which gives better messages.
pub fn schema<T: Value>() -> hclspec::Spec {
    fn object(fields: Vec<Field>) -> hclspec::Spec {
        let attributes = fields.into_iter().map(|field| (field.name.into(), member(field))).collect();
        hclspec::Spec { block: Some(Block::Object(hclspec::Object { attributes })) }
    }
    fn member(Field { name, shape, .. }: Field) -> hclspec::Spec {
        let (name, nested) = (name.into(), |fields| Some(Box::new(object(fields))));
        let block = match shape {
            Shape::Attribute(r#type) => Block::Attr(hclspec::Attr { name, r#type }),
            Shape::Block(fields) => {
                Block::BlockValue(Box::new(hclspec::Block { name, nested: nested(fields) }))
            }
            Shape::Blocks(fields) => {
                Block::BlockList(Box::new(hclspec::BlockList { name, nested: nested(fields) }))
            }
        };
        hclspec::Spec { block: Some(block) }
    }
    let Shape::Block(fields) = T::shape() else { unreachable!("a config is a block") };
    object(fields)
}

pub fn spec(task: TaskConfig) -> Result<Spec> {
    let resources = task.resources.unwrap_or_default();
    let memory = resources.allocated_resources.and_then(|allocated| allocated.memory).unwrap_or_default();
    let linux = resources.linux_resources.unwrap_or_default();
    let mut volumes = task.mounts.into_iter().map(volume).collect::<Result<Vec<_>>>()?;
    volumes.extend(task.devices.into_iter().map(|device| Volume {
        host_path: device.host_path.into(),
        task_path: device.task_path.into(),
        is_writable: device.cgroup_permissions != "r",
        follows_host_mounts: false,
    }));
    let network = task.network_isolation_spec.filter(|network| !network.path.is_empty());
    let has_low_port = resources.ports.iter().any(|port| {
        let is_mapped = network.is_some() && port.to > 0;
        (1..1024).contains(if is_mapped { &port.to } else { &port.value })
    });
    let ports = resources.ports.into_iter().filter_map(|port| {
        Some((port.label, Port { address: port.host_ip, number: port.value.try_into().ok()? }))
    });
    let job = if task.job_id.is_empty() { task.job_name } else { task.job_id };
    Ok(Spec {
        id: task.id,
        group: task.task_group_name,
        dir: TaskDir { alloc_dir: task.alloc_dir.into(), task: task.name.clone() },
        owner: Arc::new(Owner {
            node_id: task.node_id,
            alloc_id: task.alloc_id,
            namespace: task.namespace,
            job,
            task: task.name,
        }),
        options: config::decode(task.msgpack_driver_config).context("config")?,
        env: task.env.into_iter().collect(),
        user: task.user,
        has_logs: task.stdout_path != "/dev/null",
        limits: Limits {
            memory_mb: memory.memory_mb,
            memory_max_mb: memory.memory_max_mb,
            cpu_shares: linux.cpu_shares,
            cpus: linux.cpuset_cpus,
        },
        cpuset_cgroup: linux.cpuset_cgroup.into(),
        network: network.map(|network| network.path.into()),
        dns: task.dns.map(|dns| Dns { servers: dns.servers, searches: dns.searches, options: dns.options }),
        has_low_port,
        volumes,
        ports: ports.collect(),
    })
}

fn volume(mount: Mount) -> Result<Volume> {
    Volume::check_mount(&mount.task_path, &mount.selinux_label, &mount.propagation_mode)?;
    Ok(Volume {
        host_path: mount.host_path.into(),
        task_path: mount.task_path.into(),
        is_writable: !mount.readonly,
        follows_host_mounts: mount.propagation_mode == "host-to-task",
    })
}

const HANDLE_VERSION: i32 = 1;

/// The id is all that Nomad reads from a handle, and it finds our record. Nomad writes the handle to its database,
/// so anything more would put the task's environment there, secrets included.
pub fn handle(task: &TaskConfig) -> TaskHandle {
    let config = Some(TaskConfig { id: task.id.clone(), ..TaskConfig::default() });
    TaskHandle { version: HANDLE_VERSION, config, state: TaskState::Running.into() }
}

pub fn task_id(TaskHandle { version, config, .. }: TaskHandle) -> Result<String> {
    ensure!(
        version == HANDLE_VERSION,
        "the task's handle has format {version}; install the release that wrote it"
    );
    Ok(config.unwrap_or_default().id)
}

pub fn exit_result(exit: &Exit) -> ExitResult {
    match *exit {
        Exit::Code { code, oom_killed } => ExitResult { exit_code: code, signal: 0, oom_killed },
        // As a shell, and Nomad's own drivers, report it.
        Exit::Signal { signal, oom_killed } => ExitResult { exit_code: 128 + signal, signal, oom_killed },
        Exit::Failed(_) => ExitResult { exit_code: -1, signal: 0, oom_killed: false },
    }
}

pub fn duration(wire: Option<prost_types::Duration>) -> Duration {
    wire.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}

pub fn status(error: anyhow::Error) -> Status {
    Status::unknown(format!("{error:#}"))
}

/// Nomad applies the restart policy only to an error that carries this detail.
pub fn start_status(error: StartError) -> Status {
    let message = error.to_string();
    if let StartError::Permanent(_) = error {
        return Status::unknown(message);
    }
    let detail = prost_types::Any {
        type_url: "type.googleapis.com/hashicorp.nomad.plugins.shared.structs.RecoverableError".into(),
        value: structs::RecoverableError { recoverable: true }.encode_to_vec(),
    };
    let code = Code::FailedPrecondition;
    let details = google::rpc::Status { code: code.into(), message: message.clone(), details: vec![detail] };
    Status::with_details(code, message, details.encode_to_vec().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_handle_is_opened_and_a_later_one_refused() {
        let released = TaskHandle::decode(&include_bytes!("../../tests/formats/1/handle.pb")[..]).unwrap();
        assert!(task_id(released.clone()).unwrap().ends_with("/web/8c9d0e1f"));
        assert!(task_id(TaskHandle { version: 2, ..released }).unwrap_err().to_string().contains("format 2"));
    }
}
