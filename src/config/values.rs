//! The kinds of text that options hold, parsed as people type them.

use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rustix::thread::CapabilitySet;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::schema::{Value, text};

macro_rules! parsed_from_text {
    ($($type:ty),+) => {$(
        impl Value for $type {
            fn decode(raw: &Json) -> Result<Self> {
                text(raw)?.parse()
            }
        }
    )+};
}

parsed_from_text!(Capability, Endpoint, IdRanges, Name, Permissions, Signal, TaskPath, Unveil);

impl Value for Duration {
    fn decode(raw: &Json) -> Result<Self> {
        let text = text(raw)?;
        let span = if text == "0" { Ok(jiff::SignedDuration::ZERO) } else { text.parse() };
        let span = span.ok().and_then(|span| Self::try_from(span).ok());
        span.filter(|span| span.as_secs() <= 24 * 3600).with_context(|| {
            format!("{text:?} is not a duration of up to 24h; write it like \"30s\" or \"1m30s\"")
        })
    }
}

/// A path on the host.
impl Value for PathBuf {
    fn decode(raw: &Json) -> Result<Self> {
        let path = Path::new(text(raw)?);
        ensure!(path.is_absolute(), "{path:?} is relative; give the full path");
        Ok(path.components().collect())
    }
}

impl Value for SocketAddr {
    fn decode(raw: &Json) -> Result<Self> {
        let text = text(raw)?;
        socket_address(text)
            .with_context(|| format!("{text:?} is not an IP address and port, like \"127.0.0.1:9464\""))
    }
}

fn socket_address(text: &str) -> Option<SocketAddr> {
    text.trim_start_matches("http://").trim_end_matches('/').replace("localhost", "127.0.0.1").parse().ok()
}

/// Where a task reaches Consul through us.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Endpoint {
    Socket,
    Tcp(SocketAddr),
}

impl FromStr for Endpoint {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let fix = "write \"socket\", or a loopback address and port like \"127.0.0.1:8500\"";
        let lower = text.trim().to_lowercase();
        if lower == "socket" {
            return Ok(Self::Socket);
        }
        let address = socket_address(&lower).with_context(|| format!("{text:?} is no endpoint; {fix}"))?;
        ensure!(
            address.ip().is_loopback(),
            "{text:?} is not a loopback address, so others could reach it; {fix}"
        );
        ensure!(address.port() != 0, "{text:?} has no port that the task could know; {fix}");
        Ok(Self::Tcp(address))
    }
}

/// A single word or path component: the name of a task, an identity, an auth method or a service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(String);

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let is_path = matches!(text, "" | "." | "..") || text.contains(['/', '\\', '\0']);
        ensure!(!is_path, "{text:?} is not a name; give the bare name, with no path");
        ensure!(text.len() <= 200, "a name can have at most 200 bytes; shorten it");
        Ok(Self(text.to_owned()))
    }
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Signal(pub nix::sys::signal::Signal);

impl Signal {
    /// What Nomad's own drivers stop a task with when the job names no `kill_signal`.
    pub const INTERRUPT: Self = Self(nix::sys::signal::SIGINT);
    pub const KILL: Self = Self(nix::sys::signal::SIGKILL);
}

impl FromStr for Signal {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.trim().to_uppercase();
        let signal = match (upper.parse::<i32>(), upper.strip_prefix("SIG").unwrap_or(&upper)) {
            (Ok(number), _) => number.try_into(),
            (_, "IOT") => Ok(nix::sys::signal::SIGABRT),
            (_, name) => format!("SIG{name}").parse(),
        };
        signal
            .ok()
            .map(Self)
            .with_context(|| format!("{text:?} is not a signal; use a name such as \"SIGHUP\""))
    }
}

impl TryFrom<String> for Signal {
    type Error = anyhow::Error;

    fn try_from(text: String) -> Result<Self> {
        text.parse()
    }
}

impl From<Signal> for String {
    fn from(signal: Signal) -> Self {
        signal.0.to_string()
    }
}

/// A file inside a task's directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TaskPath(PathBuf);

impl FromStr for TaskPath {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        // `${NOMAD_SECRETS_DIR}/x` and `${NOMAD_TASK_DIR}/x` arrive as `/secrets/x` and `/local/x`.
        let inside_sandbox = text.starts_with("/secrets/") || text.starts_with("/local/");
        let mut path = PathBuf::new();
        for part in Path::new(if inside_sandbox { &text[1..] } else { text }).components() {
            match part {
                Component::Normal(name) => path.push(name),
                Component::CurDir => {}
                Component::ParentDir if path.pop() => {}
                _ => bail!("{text:?} is outside the task's directory; use a path like \"secrets/app.env\""),
            }
        }
        let is_directory =
            text.ends_with('/') || ["", "secrets", "local", "tmp"].map(Path::new).contains(&&*path);
        ensure!(!is_directory, "{text:?} is a directory; name a file, like \"secrets/app.env\"");
        ensure!(
            !path.starts_with("alloc"),
            "{text:?} is shared with other tasks; use a path like \"secrets/app.env\""
        );
        Ok(Self(path))
    }
}

impl std::ops::Deref for TaskPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// File mode bits, written in octal.
#[derive(Clone, Copy, Debug)]
pub struct Permissions(pub u32);

impl FromStr for Permissions {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777);
        mode.map(Self).with_context(|| format!("{text:?} is not a file mode; write it like \"0640\""))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capability(pub CapabilitySet);

impl FromStr for Capability {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let upper = text.to_uppercase();
        let set = match upper.trim_start_matches("CAP_") {
            "ALL" => Some(CapabilitySet::all().iter_names().map(|(_, one)| one).collect()),
            name => CapabilitySet::from_name(name),
        };
        set.map(Self)
            .with_context(|| format!("{text:?} is not a capability; use a name like \"net_bind_service\""))
    }
}

/// User or group ids: `0,10-20`.
#[derive(Clone, Debug)]
pub struct IdRanges(pub Vec<RangeInclusive<u32>>);

impl IdRanges {
    pub fn contains(&self, id: u32) -> bool {
        self.0.iter().any(|range| range.contains(&id))
    }
}

impl FromStr for IdRanges {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let first: u32 = first.trim().parse().ok()?;
            let last: u32 = last.trim().parse().ok()?;
            if first <= last { Some(first..=last) } else { None }
        };
        let ranges = text.split(',').filter(|part| !part.trim().is_empty()).map(range).collect::<Option<_>>();
        ranges.map(Self).with_context(|| format!("{text:?} is not a list of ids; write it like \"0,10-20\""))
    }
}

/// What a task may do below a path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
    pub create: bool,
}

impl Access {
    pub const READ: Self = Self { read: true, write: false, execute: false, create: false };
    pub const RUN: Self = Self { execute: true, ..Self::READ };
    pub const ALL: Self = Self { write: true, create: true, ..Self::RUN };

    pub fn covers(self, other: Self) -> bool {
        let letters = |Self { read, write, execute, create }| [read, write, execute, create];
        letters(self).into_iter().zip(letters(other)).all(|(has, wants)| has || !wants)
    }
}

/// A host path that a task may see: `rx:/opt/app`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unveil {
    pub access: Access,
    pub path: PathBuf,
}

impl FromStr for Unveil {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (letters, path) = text.split_once(':').unwrap_or_default();
        let letters = letters.trim().to_lowercase();
        let path = Path::new(path.trim());
        let has_known_letters = !letters.is_empty() && letters.chars().all(|letter| "rwxc".contains(letter));
        if !has_known_letters || !path.is_absolute() {
            bail!(
                "{text:?} is not understood; write letters from \"rwxc\" and a full path, like \"rx:/opt/app\""
            );
        }
        ensure!(!path.components().any(|part| part == Component::ParentDir), "write {path:?} without \"..\"");
        ensure!(
            path.parent().is_some(),
            "\"/\" cannot be unveiled; name the directories that the task needs"
        );
        let [read, write, execute, create] = ['r', 'w', 'x', 'c'].map(|letter| letters.contains(letter));
        Ok(Self { access: Access { read, write, execute, create }, path: path.components().collect() })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn a_signal_is_understood_however_it_is_typed() {
        for typed in ["SIGHUP", "hup", "sighup", " Hup\n", "1"] {
            assert_eq!(Signal::decode(&json!(typed)).unwrap().0, nix::sys::signal::SIGHUP, "{typed:?}");
        }
        assert!(Signal::decode(&json!("SIGHOP")).unwrap_err().to_string().contains("such as \"SIGHUP\""));
    }

    #[test]
    fn a_duration_needs_its_unit() {
        for (typed, millis) in [("1m30s", 90_000), ("250ms", 250), ("1.5s", 1500), ("0", 0), ("5s\n", 5000)] {
            assert_eq!(Duration::decode(&json!(typed)).unwrap().as_millis(), millis);
        }
        for typed in ["5", "-1s", "soon", "25h"] {
            assert!(Duration::decode(&json!(typed)).is_err(), "{typed:?}");
        }
    }

    #[test]
    fn spellings_of_one_destination_agree() {
        for typed in ["secrets/a", "./secrets//a", "/secrets/a", "local/../secrets/a"] {
            assert_eq!(&*typed.parse::<TaskPath>().unwrap(), Path::new("secrets/a"));
        }
        for typed in ["../x", "/etc/passwd", "/secrets/../../x", "secrets", "secrets/a/", "alloc/x", ""] {
            assert!(typed.parse::<TaskPath>().is_err(), "{typed:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_accepted_path_leaves_the_task(text in r"(/|\.\.|\.|secrets|local|a){0,9}") {
            if let Ok(path) = text.parse::<TaskPath>() {
                prop_assert!(path.components().all(|part| matches!(part, Component::Normal(_))));
            }
            if let Ok(name) = text.parse::<Name>() {
                prop_assert!(matches!(Path::new(&*name).components().collect::<Vec<_>>()[..], [Component::Normal(_)]));
            }
        }

        #[test]
        fn id_ranges_hold_their_ends_and_nothing_beyond(first in 1..1000u32, length in 0..1000u32) {
            let last = first + length;
            let ranges: IdRanges = format!(" {first} - {last}, ").parse().unwrap();
            prop_assert!(ranges.contains(first) && ranges.contains(last));
            prop_assert!(!ranges.contains(first - 1) && !ranges.contains(last + 1));
        }
    }
}
