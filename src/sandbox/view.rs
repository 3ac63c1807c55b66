//! Which of the host's files a task sees, and where.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::isolation::Isolation;
use super::request::{SandboxRequest, Volume};
use crate::config::{Access, PluginOptions, Unveil};
use crate::dir::open_without_links;

/// Where a task with a root of its own finds its directory. `/local` and `/secrets` link into it.
pub(super) const TASK_DIR: &str = "/task";

const PROGRAMS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/run/current-system/sw"];
/// Runtimes size their heaps and thread pools from these.
const HARDWARE: [&str; 3] =
    ["/sys/devices/system/cpu", "/sys/fs/cgroup", "/sys/kernel/mm/transparent_hugepage"];
/// The rest of `/etc` stays hidden: agents' configuration there often holds tokens that anyone may read.
const ETC: &str = "alternatives ca-certificates crypto-policies fonts gai.conf group host.conf hosts inputrc \
    ld.so.cache localtime mime.types nsswitch.conf os-release passwd pki/ca-trust pki/java pki/tls/cert.pem \
    pki/tls/certs pki/tls/openssl.cnf protocols resolv.conf services ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone";
const ETC_PREFIXES: [&str; 3] = ["java", "python", "perl"];
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
const DEVICE: Access = Access { write: true, ..Access::READ };

#[derive(Default, Serialize, Deserialize)]
pub(super) struct View {
    /// In the order of mounting.
    pub grants: Vec<Grant>,
    /// Volumes or unveiled paths, beyond the defaults.
    pub has_extra_grants: bool,
    /// Directories inside the grants that are covered up.
    pub masks: Vec<PathBuf>,
    /// Made for this task, in place of the host's.
    pub files: Vec<(PathBuf, String)>,
    pub task_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Grant {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
    /// `source` had no link in it when it was checked. The defaults are not checked, and may have links.
    is_resolved: bool,
}

impl Grant {
    fn in_place(path: impl Into<PathBuf>, access: Access) -> Self {
        let source = path.into();
        Self { target: source.clone(), source, access, is_resolved: false }
    }

    /// Another task may have put a link in the way since the check, and that could lead to a hidden
    /// directory. So a path that was resolved is opened without following any.
    pub fn open(&self) -> Result<OwnedFd> {
        if self.is_resolved {
            return open_without_links(&self.source);
        }
        let opened = rustix::fs::open(&self.source, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        opened.with_context(|| format!("cannot open {:?}", self.source))
    }
}

impl View {
    pub fn new(
        isolation: Isolation,
        request: &SandboxRequest,
        operator: &PluginOptions,
        state_dir: &Path,
    ) -> Result<Self> {
        let mut view = Self { task_dir: request.task_dir.into(), ..Self::default() };
        if isolation == Isolation::Off {
            return Ok(view);
        }
        if isolation == Isolation::Full {
            view.generate_files(request)?;
        }
        view.grants.extend(DEVICES.map(|path| Grant::in_place(path, DEVICE)));
        if operator.unveil_defaults {
            view.grants.extend(defaults());
        }
        view.grants.retain(|grant| {
            grant.source.exists() && !view.files.iter().any(|(path, _)| *path == grant.target)
        });

        let defaults = view.grants.len();
        let hidden = hidden_dirs(request.task_dir, state_dir);
        for unveil in &operator.unveil_paths {
            if !view.shows(unveil, isolation) {
                view.unveil(unveil, &hidden)?;
            }
        }
        for unveil in &request.options.unveil {
            if !view.shows(unveil, isolation) {
                ensure!(
                    operator.unveil_by_task,
                    "unveil of {:?} needs the operator's grant: add it to the plugin's unveil_paths, or set unveil_by_task = true",
                    unveil.path
                );
                view.unveil(unveil, &hidden)?;
            }
        }
        for Volume { host_path, task_path, is_writable } in request.volumes {
            let source = host_path
                .canonicalize()
                .with_context(|| format!("the volume at {host_path:?} is missing"))?;
            let access = if *is_writable { Access::ALL } else { Access::RUN };
            view.grants.push(Grant { source, target: mount_point(task_path), access, is_resolved: true });
        }
        view.has_extra_grants = view.grants.len() > defaults;
        view.grants.sort_by_key(|grant| grant.target.components().count());

        for Grant { source, target, .. } in &view.grants {
            for inside in hidden.iter().filter_map(|dir| dir.strip_prefix(source).ok()) {
                ensure!(
                    isolation == Isolation::Full,
                    "{source:?} contains other tasks' secrets; unveil a narrower path, or keep the agent's data elsewhere"
                );
                view.masks.push(target.join(inside));
            }
        }
        Ok(view)
    }

    fn unveil(&mut self, Unveil { path, access }: &Unveil, hidden: &[PathBuf]) -> Result<()> {
        let source = path
            .canonicalize()
            .with_context(|| format!("cannot unveil {path:?}; create it, or remove the entry"))?;
        let is_hidden = hidden.iter().any(|dir| source.starts_with(dir)) || source.starts_with("/proc");
        let is_root = source.parent().is_none();
        ensure!(!is_hidden && !is_root, "{path:?} holds other tasks' secrets; remove it from unveil");
        self.grants.push(Grant { source, target: path.clone(), access: *access, is_resolved: true });
        Ok(())
    }

    /// Whether the task has this much already.
    fn shows(&self, Unveil { path, access }: &Unveil, isolation: Isolation) -> bool {
        let is_own = match isolation {
            Isolation::Full => {
                [TASK_DIR, "/local", "/secrets", "/alloc", "/dev/shm"].iter().any(|own| path.starts_with(own))
            }
            _ => path.starts_with(&self.task_dir) || path.starts_with(self.task_dir.with_file_name("alloc")),
        };
        let is_granted =
            self.grants.iter().any(|grant| path.starts_with(&grant.target) && grant.access.covers(*access));
        is_own || is_granted || path.starts_with("/proc") || self.files.iter().any(|(file, _)| file == path)
    }

    fn generate_files(&mut self, SandboxRequest { user, dns, .. }: &SandboxRequest) -> Result<()> {
        let host = |path| fs::read_to_string(path).unwrap_or_default();
        if let Some(dns) = dns {
            self.files.push(("/etc/resolv.conf".into(), dns.resolv_conf(&host("/etc/resolv.conf"))?));
        }
        // Many programs fail for a user that has no entry.
        if user.is_dynamic {
            let name = &user.name;
            let id = user.uid;
            for (path, entry) in
                [("/etc/passwd", format!("{id}:{id}::{TASK_DIR}:/bin/sh")), ("/etc/group", format!("{id}:"))]
            {
                self.files.push((path.into(), format!("{name}:x:{entry}\n{}", host(path))));
            }
        }
        Ok(())
    }
}

fn defaults() -> Vec<Grant> {
    let mut grants = Vec::from(PROGRAMS.map(|path| Grant::in_place(path, Access::RUN)));
    for name in ETC.split_whitespace() {
        grants.push(Grant::in_place(Path::new("/etc").join(name), Access::READ));
    }
    for entry in fs::read_dir("/etc").into_iter().flatten().flatten() {
        let name = entry.file_name();
        if ETC_PREFIXES.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            grants.push(Grant::in_place(entry.path(), Access::READ));
        }
    }
    grants.extend(HARDWARE.map(|path| Grant::in_place(path, Access::READ)));
    grants
}

/// Our state, all allocations, and the second view of them that Nomad keeps beside its data directory.
fn hidden_dirs(task_dir: &Path, state_dir: &Path) -> Vec<PathBuf> {
    let above = |levels| task_dir.ancestors().nth(levels).map(Path::to_owned);
    let dirs = [Some(state_dir.into()), above(2), above(4).map(|dir| dir.join("alloc_mounts"))];
    dirs.into_iter().flatten().filter_map(|dir| dir.canonicalize().ok()).collect()
}

fn mount_point(task_path: &Path) -> PathBuf {
    let is_linked = ["/local", "/secrets"].iter().any(|link| task_path.starts_with(link));
    let path = if is_linked { task_path.strip_prefix("/").unwrap_or(task_path) } else { task_path };
    Path::new(TASK_DIR).join(path).components().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_volume_lands_where_the_task_will_look() {
        for (typed, place) in [
            ("/srv/data/", "/srv/data"),
            ("local/data", "/task/local/data"),
            ("/local/data", "/task/local/data"),
        ] {
            assert_eq!(mount_point(Path::new(typed)), Path::new(place));
        }
    }
}
