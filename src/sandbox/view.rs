//! Which of the host's files a task sees, and where.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::dns::{RESOLV_CONF, host_resolv_conf};
use super::host_files::{self, HOSTS};
use super::isolation::Isolation;
use super::program::ProgramPaths;
use super::request::SandboxRequest;
use super::volume::Volume;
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
const ETC: &str = "alternatives ca-certificates crypto-policies debian_version fonts gai.conf group host.conf \
    hostname hosts inputrc ld.so.cache localtime lsb-release mime.types nsswitch.conf os-release passwd \
    pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf protocols redhat-release resolv.conf \
    services shells ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone";
const ETC_PREFIXES: [&str; 3] = ["java", "python", "perl"];
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// A larger `hosts` file is mounted, since every task would hold its own copy in memory.
const LARGEST_COPY: u64 = 256 * 1024;
const DEVICE: Access = Access { write: true, ..Access::READ };

#[derive(Default, Serialize, Deserialize)]
pub(super) struct View {
    /// In the order of mounting.
    pub grants: Vec<Grant>,
    /// Directories inside the grants that are covered up.
    pub masks: Vec<PathBuf>,
    /// Made for this task, in place of the host's.
    pub files: Vec<(PathBuf, String)>,
    /// Symbolic links, each with its target.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// The host's files of which the task has a copy that is kept fresh.
    pub host_files: Vec<PathBuf>,
    pub has_run: bool,
    pub has_var_tmp: bool,
    pub has_sys: bool,
    pub task_dir: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Grant {
    pub source: PathBuf,
    pub target: PathBuf,
    pub access: Access,
    pub follows_host_mounts: bool,
    /// A volume or an unveiled path, whose `source` had no link in it when it was checked. The defaults are
    /// not checked, and may have links.
    is_extra: bool,
}

impl Grant {
    fn in_place(path: impl Into<PathBuf>, access: Access) -> Self {
        let source = path.into();
        Self { target: source.clone(), source, access, follows_host_mounts: true, is_extra: false }
    }

    /// Another task may have put a link in the way since the check, and that could lead to a hidden
    /// directory. So a path that was resolved is opened without following any.
    pub fn open(&self) -> Result<OwnedFd> {
        if self.is_extra {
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

        let hidden = hidden_dirs(request.task_dir.ancestors().nth(2), state_dir);
        for unveil in &operator.unveil_paths {
            if !view.shows(unveil, isolation) {
                view.unveil(unveil, &hidden)?;
            }
        }
        for unveil in &request.options.unveil {
            if !view.shows(unveil, isolation) {
                check_unveil_granted(unveil, operator)?;
                view.unveil(unveil, &hidden)?;
            }
        }
        for Volume { host_path, task_path, is_writable, follows_host_mounts } in request.volumes {
            let source = host_path
                .canonicalize()
                .with_context(|| format!("the volume at {host_path:?} is missing"))?;
            let access = if *is_writable { Access::ALL } else { Access::RUN };
            let target = mount_point(task_path);
            ensure!(
                target != Path::new("/"),
                "a volume cannot be the task's root; choose another destination"
            );
            // A volume at `/etc` stands in for all that we would have put there.
            view.remove(|path| path.starts_with(&target));
            view.grants.push(Grant {
                source,
                target,
                access,
                follows_host_mounts: *follows_host_mounts,
                is_extra: true,
            });
        }
        if isolation == Isolation::Full {
            view.add_standard_dirs(operator);
            view.link_changing_files(request);
        }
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

    /// What any task would see on a node that has all these paths. It is for `doctor`, and is never mounted.
    pub fn of_grants(operator: &PluginOptions) -> Self {
        let mut view = Self { task_dir: TASK_DIR.into(), ..Self::default() };
        view.grants.extend(DEVICES.map(|path| Grant::in_place(path, DEVICE)));
        if operator.unveil_defaults {
            view.grants.extend(defaults());
        }
        view.grants.extend(operator.unveil_paths.iter().map(|one| Grant::in_place(&one.path, one.access)));
        view
    }

    /// Adds a task's own paths to a view from [`Self::of_grants`].
    pub fn assume_unveiled(
        &mut self,
        unveils: &[Unveil],
        isolation: Isolation,
        operator: &PluginOptions,
    ) -> Result<()> {
        for unveil in unveils {
            if isolation != Isolation::Off && !self.shows(unveil, isolation) {
                check_unveil_granted(unveil, operator)?;
                self.grants.push(Grant::in_place(&unveil.path, unveil.access));
            }
        }
        Ok(())
    }

    pub fn program_paths(&self, isolation: Isolation) -> ProgramPaths {
        let mut paths = match isolation {
            Isolation::Off => return ProgramPaths(vec!["/".into()]),
            Isolation::Landlock => vec![self.task_dir.clone(), self.task_dir.with_file_name("alloc")],
            Isolation::Full => {
                Vec::from([TASK_DIR, "/local", "/secrets", "/alloc", "/tmp"].map(PathBuf::from))
            }
        };
        paths.extend(
            self.grants.iter().filter(|grant| grant.access.execute).map(|grant| grant.target.clone()),
        );
        paths.extend(
            self.links.iter().filter(|(_, to)| to.starts_with(TASK_DIR)).map(|(link, _)| link.clone()),
        );
        ProgramPaths(paths)
    }

    pub fn extra_grants(&self) -> impl Iterator<Item = &Grant> {
        self.grants.iter().filter(|grant| grant.is_extra)
    }

    /// Where the grants, files and links are in the task's root.
    pub fn paths(&self) -> impl Iterator<Item = &PathBuf> {
        let grants = self.grants.iter().map(|grant| &grant.target);
        grants.chain(self.files.iter().map(|(path, _)| path)).chain(self.links.iter().map(|(path, _)| path))
    }

    /// Removes only what the task gets by default.
    pub fn remove(&mut self, is_replaced: impl Fn(&Path) -> bool) {
        self.grants.retain(|grant| grant.is_extra || !is_replaced(&grant.target));
        self.files.retain(|(path, _)| !is_replaced(path));
        self.links.retain(|(path, _)| !is_replaced(path));
    }

    /// Whether the nearest grant above `path` is one of the defaults, such as `/usr`.
    pub fn is_in_system_dir(&self, path: &Path) -> bool {
        let above =
            self.grants.iter().filter(|grant| path != grant.target && path.starts_with(&grant.target));
        above.max_by_key(|grant| grant.target.components().count()).is_some_and(|grant| !grant.is_extra)
    }

    fn is_in_extra_grant(&self, path: impl AsRef<Path>) -> bool {
        self.extra_grants().any(|grant| path.as_ref().starts_with(&grant.target))
    }

    fn add_standard_dirs(&mut self, operator: &PluginOptions) {
        self.has_run = self.can_be_writable("/run");
        self.has_var_tmp = self.can_be_writable("/var/tmp");
        // A grant below /sys may need a mount point that only the host's mounts there have.
        self.has_sys =
            operator.unveil_defaults && !self.extra_grants().any(|grant| grant.target.starts_with("/sys"));
        if self.has_sys {
            // Only the cgroups are a file system of their own, and each mount adds to the time of a start.
            self.remove(|path| path.starts_with("/sys") && path != Path::new("/sys/fs/cgroup"));
        }
        for (link, target) in [("/var/run", "/run"), ("/etc/mtab", "/proc/self/mounts")] {
            if !self.is_in_extra_grant(link) && !self.paths().any(|path| path.starts_with(link)) {
                self.links.push((link.into(), target.into()));
            }
        }
    }

    /// Landlock's rights on a directory hold for all below it, so they must not exceed a grant there.
    fn can_be_writable(&self, dir: &str) -> bool {
        let mut inside = self.extra_grants().filter(|grant| grant.target.starts_with(dir));
        !self.is_in_extra_grant(dir) && inside.all(|grant| grant.access == Access::ALL)
    }

    /// Puts links in place of the files for which a mount will not do.
    fn link_changing_files(&mut self, request: &SandboxRequest) {
        let resolv_conf = host_resolv_conf(request.network.is_some());
        for (path, source) in [(RESOLV_CONF, resolv_conf), (HOSTS, Path::new(HOSTS))] {
            let is_small = source.metadata().is_ok_and(|file| file.is_file() && file.len() <= LARGEST_COPY);
            if is_small && self.link_in_place_of_mount(path, host_files::copy_path(source)) {
                self.host_files.push(source.into());
            }
        }
        // Programs read the time zone's name from this link.
        if let Ok(zone) = fs::read_link("/etc/localtime") {
            let zone = Path::new("/").join(zone.strip_prefix("..").unwrap_or(&zone));
            if zone.starts_with("/usr/share/zoneinfo") && self.is_in_system_dir(&zone) {
                self.link_in_place_of_mount("/etc/localtime", zone);
            }
        }
    }

    /// Returns false if the task does not get the host's file by default.
    fn link_in_place_of_mount(&mut self, path: &str, target: PathBuf) -> bool {
        let path = Path::new(path);
        if self.is_in_extra_grant(path) || !self.grants.iter().any(|grant| grant.target == path) {
            return false;
        }
        self.remove(|present| present == path);
        self.links.push((path.into(), target));
        true
    }

    fn unveil(&mut self, Unveil { path, access }: &Unveil, hidden: &[PathBuf]) -> Result<()> {
        self.grants.push(Grant {
            source: resolve_unveiled(path, hidden)?,
            target: path.clone(),
            access: *access,
            follows_host_mounts: true,
            is_extra: true,
        });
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

    fn generate_files(&mut self, SandboxRequest { user, dns, network, .. }: &SandboxRequest) -> Result<()> {
        let host = |path: &Path| fs::read_to_string(path).unwrap_or_default();
        if let Some(dns) = dns {
            self.files
                .push((RESOLV_CONF.into(), dns.resolv_conf(&host(host_resolv_conf(network.is_some())))?));
        }
        // Many programs fail for a user that has no entry.
        if user.is_dynamic {
            let name = &user.name;
            let id = user.uid;
            for (path, entry) in
                [("/etc/passwd", format!("{id}:{id}::{TASK_DIR}:/bin/sh")), ("/etc/group", format!("{id}:"))]
            {
                self.files.push((path.into(), format!("{name}:x:{entry}\n{}", host(path.as_ref()))));
            }
        }
        Ok(())
    }
}

fn check_unveil_granted(Unveil { path, .. }: &Unveil, operator: &PluginOptions) -> Result<()> {
    ensure!(
        operator.unveil_by_task,
        "unveil of {path:?} needs the operator's grant: add it to the plugin's unveil_paths, or set unveil_by_task = true"
    );
    Ok(())
}

fn resolve(path: &Path) -> Result<PathBuf> {
    path.canonicalize().with_context(|| format!("cannot unveil {path:?}; create it, or remove the entry"))
}

fn resolve_unveiled(path: &Path, hidden: &[PathBuf]) -> Result<PathBuf> {
    let source = resolve(path)?;
    let is_hidden = hidden.iter().any(|dir| source.starts_with(dir)) || source.starts_with("/proc");
    let is_root = source.parent().is_none();
    ensure!(!is_hidden && !is_root, "{path:?} holds other tasks' secrets; remove it from unveil");
    Ok(source)
}

/// Fails as a start would, if this node lacks or hides a path that the task does not have anyway.
pub fn check_unveil(
    unveil: &Unveil,
    isolation: Isolation,
    operator: &PluginOptions,
    hidden: &[PathBuf],
) -> Result<()> {
    let defaults = View::of_grants(&PluginOptions { unveil_paths: Vec::new(), ..operator.clone() });
    if defaults.shows(unveil, isolation) { Ok(()) } else { resolve_unveiled(&unveil.path, hidden).map(drop) }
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
pub fn hidden_dirs(allocations: Option<&Path>, state_dir: &Path) -> Vec<PathBuf> {
    let second_view = allocations.and_then(|dir| dir.ancestors().nth(2)).map(|dir| dir.join("alloc_mounts"));
    let dirs = [Some(state_dir.into()), allocations.map(Path::to_owned), second_view];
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
