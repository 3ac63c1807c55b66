//! Which files hold a task's token, and who may read them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Gate, IdentityNames, TaskDir, envoy, gate};
use crate::config::FileOptions;
use crate::dir::Ownership;
use crate::secret::Secret;

pub const TOKEN_FILE: &str = "secrets/consul_token";
pub const SI_TOKEN: &str = "secrets/si_token";
/// What that file held before, or nothing.
const NOMADS_SI_TOKEN: &str = "secrets/.si_token.nomad";
const LARGEST_TOKEN: usize = 4096;
pub const TOKEN_VARIABLES: [&str; 2] = ["CONSUL_HTTP_TOKEN", "CONSUL_TOKEN"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Files {
    pub readers: Readers,
    pub extra: Vec<FileOptions>,
    /// Also `secrets/si_token`.
    pub connect: bool,
    /// Also the token in Envoy's bootstrap file.
    pub proxy: bool,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Readers {
    /// The user that we run the task as.
    User { uid: u32, gid: u32 },
    /// For a served task: those who can read its JWT, or fewer.
    OfJwt { uid: Option<u32>, gid: Option<u32>, mode: Option<u32> },
}

impl Files {
    pub fn write(&self, task: &TaskDir, identity: &IdentityNames, token: &Secret) -> Result<()> {
        let (dir, token) = (task.open()?, token.expose());
        let mut files = vec![(TOKEN_FILE, token.to_owned())];
        let ownership = match self.readers {
            Readers::User { uid, gid } => {
                files.push((
                    "secrets/consul.env",
                    TOKEN_VARIABLES.map(|name| format!("{name}={token}\n")).concat(),
                ));
                Ownership { uid, gid, mode: 0o600 }
            }
            Readers::OfJwt { uid, gid, mode } => {
                files.push((gate::TOKEN_FILE, token.to_owned()));
                narrow(Ownership::of(&identity.file(task)?.2), uid, gid, mode)?
            }
        };
        if self.connect {
            if !dir.has(NOMADS_SI_TOKEN) {
                let nomads = dir.read(SI_TOKEN, LARGEST_TOKEN).ok().flatten().map(|(content, _)| content);
                dir.put(NOMADS_SI_TOKEN, &nomads.unwrap_or_default(), Ownership::private())?;
            }
            files.push((SI_TOKEN, token.to_owned()));
        }
        // One file that cannot be written must not keep the token from the others.
        let mut results: Vec<_> =
            files.iter().map(|(path, content)| dir.put(path, content.as_bytes(), ownership)).collect();
        for FileOptions { destination, data } in &self.extra {
            results.push(dir.put(&**destination, data.replace("{{token}}", token).as_bytes(), ownership));
        }
        if self.proxy {
            results.push(envoy::put_token(&dir, token, ownership));
        }
        results.into_iter().collect::<Result<()>>()?;
        match self.readers {
            Readers::User { .. } => Ok(()),
            Readers::OfJwt { .. } => Gate(task).open(),
        }
    }

    /// Nomad builds a proxy's next bootstrap file with the token in `si_token`, so ours must not die there.
    pub fn give_back_si_token(task: &TaskDir) -> Result<()> {
        let dir = task.open()?;
        let Some((nomads, _)) = dir.read(NOMADS_SI_TOKEN, LARGEST_TOKEN)? else { return Ok(()) };
        match nomads.is_empty() {
            true => dir.remove(SI_TOKEN),
            false => dir.put(SI_TOKEN, &nomads, Ownership::private())?,
        }
        dir.remove(NOMADS_SI_TOKEN);
        Ok(())
    }
}

fn narrow(jwt: Ownership, uid: Option<u32>, gid: Option<u32>, mode: Option<u32>) -> Result<Ownership> {
    let wanted = mode.or(gid.map(|_| 0o640)).or(uid.map(|_| 0o600)).unwrap_or(0o644);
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

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn whoever_reads_a_served_token_could_read_the_jwt(
            jwt_mode in prop::sample::select(vec![0o600, 0o640, 0o644]),
            (uid, gid, mode) in (of(1..3u32), of(1..3u32), of(0..0o777u32)),
            (reader, group) in (1..4u32, 1..4u32),
        ) {
            let jwt = Ownership { uid: 1, gid: 1, mode: jwt_mode };
            if let Ok(token) = narrow(jwt, uid, gid, mode) {
                prop_assert!(!reads(token, reader, group) || reads(jwt, reader, group));
            }
        }
    }
}
