//! Reading the JWT that Nomad writes for a task. Consul verifies it; we only check whose it is.

use std::fs::Metadata;
use std::sync::Arc;

use serde::Deserialize;

use crate::fault::{Cause, Fault};
use crate::secret::Secret;
use crate::state::TaskDir;

const LARGEST_JWT: usize = 64 * 1024;

/// The names that a task's `identity` block may have, the preferred one first.
#[derive(Clone, Debug)]
pub struct IdentityNames(pub Arc<[String]>);

pub struct Jwt {
    pub text: Secret,
    pub claims: Claims,
    pub identity: String,
}

#[derive(Clone, Deserialize)]
pub struct Claims {
    pub nomad_allocation_id: String,
    pub nomad_task: Option<String>,
    pub aud: Option<serde_json::Value>,
    pub exp: Option<i64>,
}

impl IdentityNames {
    pub fn named(name: Option<&str>) -> Self {
        match name {
            Some(name) => Self(Arc::new([name.into()])),
            None => Self(Arc::new(["consul".into(), "consul_default".into()])),
        }
    }

    pub fn names(&self) -> &[String] {
        &self.0
    }

    pub fn is_in(&self, dir: &TaskDir) -> bool {
        self.0.iter().any(|name| dir.has(&file_of(name)))
    }

    /// The block that gives a task what keeper needs. HCL allows only one attribute in a block of one
    /// line, so this has several lines, and belongs at the end of a message.
    pub fn block(&self) -> String {
        let name = self.0.first().map_or("consul", String::as_str);
        format!(
            "identity {{\n  name = {name:?}\n  aud  = [\"consul.io\"]\n  ttl  = \"1h\"\n  file = true\n}}"
        )
    }

    /// The file as it is, which may be half-written.
    pub fn file(&self, dir: &TaskDir) -> Result<(&str, Vec<u8>, Metadata), Fault> {
        let opened = dir.open().map_err(Fault::of_node)?;
        for name in self.names() {
            let read = opened.read(file_of(name), LARGEST_JWT);
            if let Some((content, file)) =
                read.map_err(|error| Cause::Identity.because(format!("{error:#}")))?
            {
                return Ok((name, content, file));
            }
        }
        Err(Cause::Identity.because(format!(
            "task {:?} has no JWT file. Nomad gives a poststop task none after `nomad job stop`, so such a task needs \
             the relay's key _keeper/token. To any other, add this, with no filepath:\n{}",
            dir.task,
            self.block()
        )))
    }

    /// Expiry is left for Consul to judge, since its clock is the one that counts.
    pub fn read(&self, dir: &TaskDir, alloc_id: &str) -> Result<Jwt, Fault> {
        let (identity, content, _) = self.file(dir)?;
        let path = file_of(identity);
        let text = String::from_utf8_lossy(&content);
        let text = text.trim();
        let claims: Claims = jsonwebtoken::dangerous::insecure_decode_claims(text).map_err(|_| {
            Cause::Jwt.because(format!("{path} is not a whole JWT; Nomad writes it again at each renewal"))
        })?;
        if claims.nomad_allocation_id != alloc_id || claims.nomad_task.as_ref() != Some(&dir.task) {
            return Err(Cause::Identity
                .because(format!("{path} is another task's JWT; leave that file for Nomad to write")));
        }
        if claims.exp.is_none() {
            return Err(Cause::Identity.because(format!(
                "Nomad never renews identity {identity:?} of task {:?}, so add ttl = \"1h\" to that block",
                dir.task
            )));
        }
        Ok(Jwt { text: Secret::new(text), claims, identity: identity.to_owned() })
    }
}

fn file_of(identity: &str) -> String {
    format!("secrets/nomad_{identity}.jwt")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The claims are `{"nomad_allocation_id":"a","nomad_task":"web","exp":1}`.
    const JWT: &str =
        "eyJhbGciOiJSUzI1NiJ9.eyJub21hZF9hbGxvY2F0aW9uX2lkIjoiYSIsIm5vbWFkX3Rhc2siOiJ3ZWIiLCJleHAiOjF9.c2ln";

    fn read(content: &str, alloc_id: &str, task: &str) -> Result<String, Cause> {
        let alloc = tempfile::tempdir().unwrap();
        let dir = TaskDir { alloc_dir: alloc.path().into(), task: task.into() };
        std::fs::create_dir_all(dir.path().join("secrets")).unwrap();
        std::fs::write(dir.path().join(file_of("consul_default")), content).unwrap();
        IdentityNames::named(None)
            .read(&dir, alloc_id)
            .map(|jwt| jwt.text.expose().into())
            .map_err(|fault| fault.cause)
    }

    #[test]
    fn only_the_tasks_own_jwt_is_taken() {
        assert_eq!(read(&format!("{JWT}\n"), "a", "web"), Ok(JWT.into()));
        assert_eq!(read(JWT, "b", "web"), Err(Cause::Identity));
        assert_eq!(read(JWT, "a", "db"), Err(Cause::Identity));
    }

    #[test]
    fn a_half_written_jwt_is_a_fault_that_passes() {
        for length in 0..JWT.rfind('.').unwrap() {
            assert_eq!(read(&JWT[..length], "a", "web"), Err(Cause::Jwt));
        }
    }
}
