//! Why a task cannot run a program. The kernel gives only ENOENT or EACCES, and each has several causes.

use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::StatVfsMountFlags;

use super::user::User;

/// As in the kernel, for links and for interpreters.
const MOST_LINKS: usize = 40;
const LONGEST_FIRST_LINE: u64 = 256;

/// The paths below which the sandbox lets a task run programs.
pub struct ProgramPaths(pub(super) Vec<PathBuf>);

impl ProgramPaths {
    /// It needs no look at the files, so it holds for any node with these options.
    pub fn check_grant(&self, program: &Path) -> Result<()> {
        ensure!(
            self.cover(program),
            "the sandbox lets a task run nothing at {program:?}. If the program is there, add this to the plugin's \
             config:\nunveil_paths = [{:?}]",
            format!(
                "rx:{}",
                program.parent().filter(|dir| dir.parent().is_some()).unwrap_or(program).display()
            )
        );
        Ok(())
    }

    /// Looks at the files, on the host or from inside the sandbox. `None` stands for any dynamic user.
    pub fn check(&self, program: &Path, user: Option<&User>) -> Result<()> {
        self.check_file(program, user)?;
        match interpreter(program) {
            Some(interpreter) => self.check_file(&interpreter, user).context("its interpreter"),
            None => Ok(()),
        }
    }

    fn check_file(&self, program: &Path, user: Option<&User>) -> Result<()> {
        let program = &self.follow_links(program);
        self.check_grant(program)?;
        let name = user.map_or("a dynamic user".into(), |user| format!("user {}", user.name));
        let above = Vec::from_iter(program.ancestors().skip(1).filter(|dir| self.cover(dir)));
        for dir in above.into_iter().rev() {
            let is_closed = dir.metadata().is_ok_and(|found| !may_execute(&found, user));
            ensure!(!is_closed, "{name} may not enter {dir:?}. Run:\nchmod a+x {}", quoted(dir));
        }
        let file = match program.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                bail!("{program:?} does not exist; install it, or correct the path")
            }
            found => found.with_context(|| format!("cannot look at {program:?}"))?,
        };
        ensure!(file.is_file(), "{program:?} is no file; name the program itself");
        ensure!(
            !rustix::fs::statvfs(program)?.f_flag.contains(StatVfsMountFlags::NOEXEC),
            "{program:?} is on a file system that is mounted with noexec; move it, or remove that option"
        );
        ensure!(
            may_execute(&file, user),
            "{name} may not run {program:?}. Run:\nchmod a+rx {}",
            quoted(program)
        );
        Ok(())
    }

    fn cover(&self, path: &Path) -> bool {
        self.0.iter().any(|granted| path.starts_with(granted))
    }

    /// A link in `/usr/local` often leads to a directory that the task cannot see. One that is itself
    /// unveiled, or lies above such a path, was followed when that was mounted.
    fn follow_links(&self, program: &Path) -> PathBuf {
        let is_mounted = |link: &Path| self.0.iter().any(|granted| granted.starts_with(link));
        let mut path = program.to_owned();
        for _ in 0..MOST_LINKS {
            let links = path.ancestors().filter(|part| !is_mounted(part));
            let topmost = links.filter_map(|link| Some((link, link.read_link().ok()?))).last();
            let Some((link, target)) = topmost else { break };
            // `..` leads from where the directory really is: from `/bin` to `/usr`.
            let dir = link.parent().unwrap_or(link);
            let dir = dir.canonicalize().ok().filter(|real| self.cover(real)).unwrap_or(dir.into());
            path = without_dots(&dir.join(target).join(path.strip_prefix(link).unwrap_or(&path)));
        }
        path
    }
}

fn without_dots(path: &Path) -> PathBuf {
    let mut clean = PathBuf::new();
    for component in path.components() {
        if component == Component::ParentDir {
            clean.pop();
        } else {
            clean.push(component);
        }
    }
    clean
}

/// The first file of this name in the directories of a `PATH`.
pub fn find_on_path(name: &str, path: &str) -> Result<PathBuf> {
    let found = std::env::split_paths(path)
        .map(|dir| dir.join(name))
        .find(|file| file.is_symlink() || file.is_file());
    found.with_context(|| {
        format!("there is no {name:?} in local/, in the task's directory or on its PATH; give its full path")
    })
}

fn may_execute(file: &Metadata, user: Option<&User>) -> bool {
    let bit = match user {
        Some(user) if user.uid == file.uid() => 0o100,
        Some(user) if user.groups.contains(&file.gid()) => 0o010,
        _ => 0o001,
    };
    file.mode() & bit != 0
}

fn interpreter(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    File::open(script).ok()?.take(LONGEST_FIRST_LINE).read_to_end(&mut start).ok()?;
    // A carriage return is part of the name to the kernel, and a common reason for ENOENT.
    let line = String::from_utf8_lossy(start.strip_prefix(b"#!")?).into_owned();
    let name = line.split([' ', '\t', '\n']).find(|word| !word.is_empty())?;
    name.starts_with('/').then(|| name.into())
}

/// For a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn each_cause_gets_its_own_advice() {
        let dir = tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap();
        let path = |name: &str| dir.path().join(name);
        let set_mode =
            |name: &str, mode| fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
        fs::create_dir(path("closed")).unwrap();
        for (name, content, mode) in [
            ("sound", "#! /bin/sh -e\n", 0o755),
            ("it's", "", 0o744),
            ("dos", "#!/bin/sh\r\n", 0o755),
            ("closed/inner", "", 0o755),
        ] {
            fs::write(path(name), content).unwrap();
            set_mode(name, mode);
        }
        set_mode("", 0o755);
        set_mode("closed", 0o700);
        symlink("/opt/app/bin/x", path("link")).unwrap();

        let paths = ProgramPaths(vec![dir.path().into(), "/bin".into(), "/usr".into()]);
        let fault = |name: &str| format!("{:#}", paths.check(&path(name), None).unwrap_err());
        paths.check(&path("sound"), None).unwrap();
        assert!(fault("it's").ends_with(r"/it'\''s'"));
        assert!(fault("dos").starts_with(r#"its interpreter: "/bin/sh\r" does not exist"#));
        assert!(fault("closed/inner").contains("may not enter"));
        assert!(fault("link").ends_with("unveil_paths = [\"rx:/opt/app/bin\"]"));
        assert!(fault("absent").contains("does not exist"));
    }
}
