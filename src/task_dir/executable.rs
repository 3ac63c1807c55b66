//! Artifacts and templates arrive without execute bits. Nomad's own drivers add them to the command, so we do.

use std::fs::Permissions;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::dir::Dir;
use crate::state::TaskDir;

/// Does nothing unless the command is a file in the task's own directory or in `alloc/`.
pub fn make_executable(dir: &TaskDir, command: &Path) {
    let Ok(alloc) = Dir::open(&dir.alloc_dir) else { return };
    for path in candidates(dir, command) {
        let is_own = path.starts_with(&dir.task) || path.starts_with("alloc");
        if is_own && let Ok((file, metadata)) = alloc.open_file(path, OFlags::RDONLY) {
            let mode = metadata.mode() & 0o777;
            let executable_where_readable = mode | (mode & 0o444) >> 2;
            let _ = file.set_permissions(Permissions::from_mode(executable_where_readable));
            return;
        }
    }
}

/// Where the command may be, relative to the allocation's directory.
fn candidates(dir: &TaskDir, command: &Path) -> Vec<PathBuf> {
    if let Ok(on_host) = command.strip_prefix(&dir.alloc_dir) {
        return vec![on_host.to_owned()];
    }
    let task = Path::new(&dir.task);
    let inside = command.strip_prefix("/task").or(command.strip_prefix("/")).unwrap_or(command);
    let mut paths = vec![task.join("local").join(inside), task.join(inside)];
    if inside.starts_with("alloc") {
        paths.insert(0, inside.to_owned());
    }
    paths
}
