//! Which files hold a task's token, and who may read them.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::jwt::IdentityNames;
use super::{envoy, gate};
use crate::dir::{Dir, Ownership};
use crate::secret::Secret;
use crate::state::{ExtraFile, FilesSpec, Readers, TaskDir};

pub const TOKEN_FILE: &str = "secrets/consul_token";
const ENV_FILE: &str = "secrets/consul.env";
pub const SI_TOKEN: &str = "secrets/si_token";
/// What that file held before, or nothing.
const NOMADS_SI_TOKEN: &str = "secrets/.si_token.nomad";
const LARGEST_TOKEN: usize = 4096;
pub const TOKEN_VARIABLES: [&str; 2] = ["CONSUL_HTTP_TOKEN", "CONSUL_TOKEN"];

pub struct TokenFiles<'a> {
    pub task: &'a TaskDir,
    pub identity: &'a IdentityNames,
    pub spec: FilesSpec,
    pub extra: &'a [ExtraFile],
}

impl TokenFiles<'_> {
    /// One file that cannot be written does not keep the token from the others.
    pub fn write(&self, token: &Secret) -> Result<()> {
        let (dir, token) = (self.task.open()?, token.expose());
        let ownership = token_ownership(self.task, self.identity, self.spec.readers)?;
        let put = |path: &Path, content: &str| put(&dir, path, content.as_bytes(), ownership);

        let mut results = vec![put(TOKEN_FILE.as_ref(), token)];
        results.push(match self.spec.readers {
            Readers::User { .. } => {
                put(ENV_FILE.as_ref(), &TOKEN_VARIABLES.map(|name| format!("{name}={token}\n")).concat())
            }
            Readers::OfJwt { .. } => put(gate::TOKEN_FILE.as_ref(), token),
        });
        if self.spec.connect {
            results.push(keep_nomads_si_token(&dir).and_then(|()| put(SI_TOKEN.as_ref(), token)));
        }
        for ExtraFile { destination, data } in self.extra {
            results.push(put(destination, &data.replace("{{token}}", token)));
        }
        if self.spec.proxy {
            results.push(envoy::put_token(&dir, token, ownership));
        }
        results.into_iter().collect()
    }
}

pub fn token_ownership(task: &TaskDir, identity: &IdentityNames, readers: Readers) -> Result<Ownership> {
    match readers {
        Readers::User { uid, gid } => Ok(Ownership { uid, gid, mode: 0o600 }),
        Readers::OfJwt { uid, gid, mode } => {
            let (_, _, jwt_file) = identity.file(task)?;
            narrow(Ownership::of(&jwt_file), uid, gid, mode)
        }
    }
}

/// Replacing a file takes room for both versions. Where there is none, the file is overwritten in place,
/// which takes no room, since all tokens have one length.
fn put(dir: &Dir, path: &Path, content: &[u8], ownership: Ownership) -> Result<()> {
    let Err(error) = dir.put(path, content, ownership) else { return Ok(()) };
    let is_full = error.downcast_ref().map(std::io::Error::kind) == Some(std::io::ErrorKind::StorageFull);
    if !is_full {
        return Err(error);
    }
    if dir.overwrite(path, content, ownership).is_ok() {
        return Ok(());
    }
    if path.starts_with("secrets") {
        return Err(error)
            .context("secrets/ is full, so raise the task's resources.secrets or put less there");
    }
    Err(error)
}

fn keep_nomads_si_token(dir: &Dir) -> Result<()> {
    if dir.has(NOMADS_SI_TOKEN) {
        return Ok(());
    }
    let nomads = match dir.read(SI_TOKEN, LARGEST_TOKEN) {
        Ok(Some((content, _))) => content,
        Ok(None) | Err(_) => Vec::new(),
    };
    dir.put(NOMADS_SI_TOKEN, &nomads, Ownership::private())
}

/// Nomad builds a proxy's next bootstrap file with the token in `si_token`, so ours must not die there.
pub fn give_back_si_token(task: &TaskDir) -> Result<()> {
    let dir = task.open()?;
    let Some((nomads, _)) = dir.read(NOMADS_SI_TOKEN, LARGEST_TOKEN)? else { return Ok(()) };
    if nomads.is_empty() {
        dir.remove(SI_TOKEN);
    } else {
        dir.put(SI_TOKEN, &nomads, Ownership::private())?;
    }
    dir.remove(NOMADS_SI_TOKEN);
    Ok(())
}

fn narrow(jwt: Ownership, uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<Ownership> {
    let wanted = match (mode, gid, uid) {
        (Some(mode), _, _) => mode,
        (None, Some(_), _) => 0o640,
        (None, None, Some(_)) => 0o600,
        (None, None, None) => 0o644,
    };
    let narrowed = Ownership {
        uid: uid.unwrap_or(jwt.uid),
        gid: gid.unwrap_or(jwt.gid),
        mode: wanted & jwt.mode & 0o666,
    };
    let adds_reader = narrowed.uid != jwt.uid || (narrowed.gid != jwt.gid && narrowed.mode & 0o040 != 0);
    ensure!(
        jwt.mode & 0o004 != 0 || !adds_reader,
        "only user {} may read the task's JWT, so remove uid and gid from the companion's consul block",
        jwt.uid
    );
    Ok(narrowed)
}

#[cfg(test)]
mod tests {
    use proptest::option::of;
    use proptest::prelude::*;

    use super::*;

    fn reads(file: Ownership, uid: u32, gid: u32) -> bool {
        uid == file.uid || (gid == file.gid && file.mode & 0o040 != 0) || file.mode & 0o004 != 0
    }

    #[test]
    fn the_companions_options_narrow_a_public_jwt() {
        let jwt = Ownership { uid: 0, gid: 0, mode: 0o644 };
        assert_eq!(narrow(jwt, None, None, None).unwrap(), jwt);
        assert_eq!(narrow(jwt, Some(7), None, None).unwrap(), Ownership { uid: 7, gid: 0, mode: 0o600 });
        assert_eq!(narrow(jwt, None, Some(8), None).unwrap(), Ownership { uid: 0, gid: 8, mode: 0o640 });
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whoever_reads_a_served_token_could_read_the_jwt(
            jwt_mode in prop::sample::select(vec![0o600, 0o640, 0o644]),
            (uid, gid, mode) in (of(1..3u32), of(1..3u32), of(0..0o777u32)),
            (reader, group) in (1..4u32, 1..4u32),
        ) {
            let jwt = Ownership { uid: 1, gid: 1, mode: jwt_mode };
            let keeps_the_owners = uid.is_none_or(|uid| uid == 1) && gid.is_none_or(|gid| gid == 1);
            match narrow(jwt, uid, gid, mode) {
                Ok(token) => prop_assert!(!reads(token, reader, group) || reads(jwt, reader, group)),
                Err(_) => prop_assert!(jwt_mode != 0o644 && !keeps_the_owners, "a safe choice was refused"),
            }
        }
    }
}
