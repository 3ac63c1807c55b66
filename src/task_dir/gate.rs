//! Holding a task of another driver until its token is written.
//!
//! Nomad starts a task only when its templates have rendered, and ours first reads the *gate*. A closed
//! gate is a link to a FIFO, so that read blocks. To open it we put a plain file in its place and
//! answer whoever waits on the FIFO. This needs no ACL policy and costs no polling interval.

use std::collections::VecDeque;
use std::fmt::Write as _;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use anyhow::Result;
use rustix::fs::{Mode, OFlags, mkfifoat, symlinkat};

use super::location::ENDPOINT_SOCKET;
use crate::config::Endpoint;
use crate::dir::{Dir, Ownership};
use crate::secret::Secret;
use crate::state::TaskDir;

pub const TEMPLATE: &str = "local/consul.env.tpl";
/// Unlike `consul_token`, Nomad never writes it.
pub(super) const TOKEN_FILE: &str = "secrets/keeper_token";
// Beside `local/`, where a container sees neither and a migration copies neither.
const GATE: &str = ".keeper-gate";
const FIFO: &str = ".keeper-wait";
const OPEN: &str = "open";
const TURNED_AWAY: &str = "turned away";

/// Limits of the search for the rendered template, whose destination the job chooses.
const MOST_ENTRIES_SEARCHED: usize = 2000;
const LARGEST_RENDERED: usize = 4096;

/// What Nomad has made of the template.
#[derive(Debug, PartialEq)]
pub enum Rendered {
    ThisToken,
    AnotherToken,
    /// The task has no such template, or Nomad has yet to render it for the first time.
    Nothing,
}

pub struct Gate<'a>(pub &'a TaskDir);

impl Gate<'_> {
    pub fn is_up(&self) -> bool {
        self.0.has(FIFO)
    }

    /// Whether the task began before any companion had put up its gate.
    pub fn was_bypassed(&self) -> bool {
        self.0.has("secrets") && !self.is_up()
    }

    pub fn close(&self, endpoint: Option<Endpoint>) -> Result<()> {
        let dir = self.write_template(endpoint)?;
        // If it is there already, Nomad may be waiting on it.
        if !dir.has(FIFO) {
            mkfifoat(&dir, FIFO, Mode::RUSR | Mode::WUSR)?;
        }
        dir.replace(GATE, |draft| Ok(symlinkat(FIFO, &dir, draft)?))
    }

    pub fn open(&self) -> Result<()> {
        self.0.open()?.put(GATE, OPEN.as_bytes(), Ownership::public())?;
        self.admit();
        Ok(())
    }

    /// Lets a waiting reader of an open gate through. One may have followed the link just before
    /// the gate opened, so this bears repeating.
    pub fn admit(&self) {
        self.answer(OPEN);
    }

    /// Ends the wait of a reader that will get no token, which fails its task.
    pub fn turn_away(&self) {
        self.answer(TURNED_AWAY);
    }

    fn answer(&self, word: &str) {
        if let Ok(mut fifo) = self.0.open().and_then(|dir| dir.open_fifo(FIFO, OFlags::WRONLY)) {
            let _ = fifo.write(word.as_bytes());
        }
    }

    pub fn write_template(&self, endpoint: Option<Endpoint>) -> Result<Dir> {
        let [gate, token] =
            [GATE, TOKEN_FILE].map(|file| go_string(self.0.path().join(file).as_os_str().as_bytes()));
        let mut variables = String::from("CONSUL_HTTP_TOKEN={{ $token }}\nCONSUL_TOKEN={{ $token }}\n");
        if let Some(endpoint) = endpoint {
            let address = match endpoint {
                Endpoint::Tcp(address) => format!("http://{address}"),
                Endpoint::Socket => format!(
                    r#"{{{{ print "unix://" (env "NOMAD_SECRETS_DIR") "/{ENDPOINT_SOCKET}" | toJSON }}}}"#
                ),
            };
            variables += &format!("CONSUL_HTTP_ADDR={address}\nCONSUL_HTTP_SSL=false\n");
        }
        let failure =
            failure("keeper: the companion stopped before this task had a token. Its events say why");
        // Nomad evaluates a template before its files have been read, so the last branch cannot raise an
        // error. It is a line that no env file may have.
        self.put_template(&format!(
            r#"{{{{ $gate := file {gate} }}}}{{{{ $token := "" -}}}}
{{{{ if eq $gate "{TURNED_AWAY}" }}}}{failure}{{{{ else if $gate }}}}{{{{ $token = file {token} }}}}{{{{ end -}}}}
{{{{ if $token }}}}{variables}CONSUL_HTTP_TOKEN_FILE={{{{ print (env "NOMAD_SECRETS_DIR") "/keeper_token" | toJSON }}}}
{{{{ else }}}}keeper has no token for this task
{{{{ end }}}}"#
        ))
    }

    /// Looks through `secrets/` and then the rest of the task's directory, level by level.
    pub fn rendered(&self, token: &Secret) -> Result<Rendered> {
        let task = self.0.open()?;
        let mut found = Rendered::Nothing;
        let mut paths = VecDeque::from([PathBuf::from("secrets"), PathBuf::new()]);
        let mut budget = MOST_ENTRIES_SEARCHED;
        while let Some(path) = paths.pop_front() {
            let Ok(dir) = task.enter(&path) else { continue };
            for name in dir.names()?.filter(|name| name != "." && name != "..").take(budget) {
                budget -= 1;
                let Ok(Some((content, _))) = dir.read(&name, LARGEST_RENDERED) else {
                    paths.push_back(path.join(name));
                    continue;
                };
                let text = String::from_utf8_lossy(&content);
                if text.starts_with("CONSUL_HTTP_TOKEN=") && text.contains("/keeper_token") {
                    if text.contains(token.expose()) {
                        return Ok(Rendered::ThisToken);
                    }
                    found = Rendered::AnotherToken;
                }
            }
            if found == Rendered::AnotherToken {
                break;
            }
        }
        Ok(found)
    }

    /// Makes the task fail with `message` if it starts from now on.
    pub fn refuse(&self, message: &str) -> Result<()> {
        self.put_template(&failure(message)).map(drop)
    }

    fn put_template(&self, template: &str) -> Result<Dir> {
        let dir = Dir::open(&self.0.alloc_dir)?.make(&self.0.task, Ownership::public())?;
        dir.put(TEMPLATE, template.as_bytes(), Ownership::public())?;
        Ok(dir)
    }
}

/// An action that fails with `message` in its error. Templates have no function for that.
fn failure(message: &str) -> String {
    format!("{{{{ parseInt {} }}}}", go_string(message.as_bytes()))
}

/// A Go string literal in which nothing can be taken for a quote or for a template's delimiter.
fn go_string(bytes: &[u8]) -> String {
    let mut literal = String::from('"');
    for &byte in bytes {
        if byte.is_ascii_alphanumeric() || b"/._-,: ".contains(&byte) {
            literal.push(byte.into());
        } else {
            let _ = write!(literal, "\\x{byte:02x}");
        }
    }
    literal + "\""
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_bytes_make_one_literal_that_decodes_to_them(bytes: Vec<u8>) {
            let literal = go_string(&bytes);
            let inner = &literal[1..literal.len() - 1];
            prop_assert_eq!(inner.find(['"', '{', '}', '`', '\n']), None);
            let mut parts = inner.split("\\x");
            let mut decoded = Vec::from(parts.next().unwrap());
            for part in parts {
                decoded.push(u8::from_str_radix(&part[..2], 16).unwrap());
                decoded.extend(part[2..].bytes());
            }
            prop_assert_eq!(decoded, bytes);
        }
    }
}
