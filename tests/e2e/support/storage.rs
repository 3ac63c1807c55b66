//! Volumes, templates and new versions of a job, for the tests of a task's files.

use super::*;

pub fn template(destination: &str, perms: &str, data: &str) -> String {
    format!("template {{\ndestination = {destination:?}\nperms = {perms:?}\ndata = {data:?}\n}}\n")
}

pub fn volume(source: &str) -> String {
    format!("volume \"v\" {{\ntype = \"host\"\nsource = {source:?}\n}}\n")
}

pub fn mount(destination: &str, more: &str) -> String {
    format!("volume_mount {{\nvolume = \"v\"\ndestination = {destination:?}\n{more}\n}}\n")
}

/// Makes each in `/run/volumes`, open to all, and returns the agent's configuration.
pub fn host_volumes(names: &[&str]) -> String {
    let mut blocks = String::new();
    for name in names {
        shell(&format!("mkdir -p -m 777 /run/volumes/{name}"));
        blocks += &format!("host_volume {name:?} {{ path = \"/run/volumes/{name}\" }}\n");
    }
    format!("client {{\n{blocks}}}")
}

/// Submits a version of the job, and waits for the allocation that replaces any earlier one.
pub fn deploy<'a>(cluster: &'a Cluster, name: &str, more: &str, tasks: &[Task]) -> Alloc<'a> {
    let ids = || {
        let all = cluster.nomad("GET", "allocations", Json::Null);
        Vec::from_iter(items(&all).filter(|alloc| alloc["JobID"] == name).map(|alloc| string(&alloc["ID"])))
    };
    let earlier = ids();
    cluster.submit(&job(name, &[group("g", more, tasks)]));
    Alloc { id: until_some(|| ids().into_iter().find(|id| !earlier.contains(id))), cluster }
}
