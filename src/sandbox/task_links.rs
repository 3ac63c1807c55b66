//! Under `exec` the task's directory is its root, so a template for `etc/app.conf` is at `/etc/app.conf`.
//! Here a link leads from that path into `/task`. Unlike a mount, it still holds when Nomad replaces the file.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::view::{TASK_DIR, View};
use crate::dir::Dir;

/// The sandbox has these itself.
const RESERVED: [&str; 11] = [
    "/alloc", "/dev", "/local", "/private", "/proc", "/run", "/secrets", "/sys", "/task", "/tmp", "/var/tmp",
];
/// For each directory. A task may have filled its own with files before a restart.
const MOST_ENTRIES: usize = 1000;

pub(super) fn add_to(view: &mut View) -> Result<()> {
    add_entries(view, &Dir::open(&view.task_dir)?, Path::new("/"));
    Ok(())
}

fn add_entries(view: &mut View, dir: &Dir, inside: &Path) {
    for name in dir.entries().take(MOST_ENTRIES) {
        let path = inside.join(&name);
        let is_dot_file_of_home = inside == Path::new("/") && name.as_encoded_bytes().starts_with(b".");
        let is_reserved = RESERVED.iter().any(|reserved| path == Path::new(reserved));
        if is_dot_file_of_home || is_reserved || view.extra_grants().any(|grant| grant.target == path) {
            continue;
        }
        if !has_dir(view, &path) {
            view.remove(|present| present == path);
            let target = PathBuf::from_iter(Path::new(TASK_DIR).iter().chain(path.iter().skip(1)));
            view.links.push((path, target));
        } else if !is_host_link(view, &path)
            && let Ok(inner) = dir.enter(&name)
        {
            add_entries(view, &inner, &path);
        }
    }
}

/// Whether the task's root has a directory there already, which the task's files are merged into.
fn has_dir(view: &View, path: &Path) -> bool {
    let is_from_host = view.grants.iter().any(|grant| path.starts_with(&grant.target));
    (is_from_host && path.is_dir())
        || path == Path::new("/var")
        || view.paths().any(|present| present != path && present.starts_with(path))
}

/// Nothing is made through a link, such as `/usr/local/man`, since it may lead anywhere.
fn is_host_link(view: &View, path: &Path) -> bool {
    view.is_in_system_dir(path) && path.is_symlink()
}
