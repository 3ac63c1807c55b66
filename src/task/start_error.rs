//! Whether a failed start is worth another attempt. Nomad applies the job's restart policy only if we say so.

use rustix::io::Errno;

use crate::fault::Fault;

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("{0}")]
    Transient(String),
    #[error("{0}")]
    Permanent(String),
}

/// The node has run out of something, which is no fault of the job's.
const SHORTAGES: [Errno; 6] =
    [Errno::MFILE, Errno::NFILE, Errno::NOMEM, Errno::AGAIN, Errno::NOSPC, Errno::DQUOT];

impl StartError {
    /// Goes by the text, as that is all that a supervisor reports of its errors.
    pub fn from_message(message: String) -> Self {
        let names = |errno: &Errno| {
            let number = errno.raw_os_error();
            message.contains(&format!("(os error {number})"))
                || message.contains(&nix::errno::Errno::from_raw(number).to_string())
        };
        if SHORTAGES.iter().any(names) { Self::Transient(message) } else { Self::Permanent(message) }
    }

    pub fn transient(error: anyhow::Error) -> Self {
        Self::Transient(format!("{error:#}"))
    }
}

impl From<anyhow::Error> for StartError {
    fn from(error: anyhow::Error) -> Self {
        if error.is::<tokio::time::error::Elapsed>() {
            return Self::transient(error);
        }
        Self::from_message(format!("{error:#}"))
    }
}

impl From<Fault> for StartError {
    fn from(fault: Fault) -> Self {
        let message = format!("no Consul token: {fault}");
        if fault.is_transient() { Self::Transient(message) } else { Self::from_message(message) }
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_a_shortage_is_worth_another_attempt() {
        let is_transient =
            |error: anyhow::Error| matches!(error.context("x").into(), StartError::Transient(_));
        assert!(is_transient(Errno::MFILE.into()));
        assert!(is_transient(nix::errno::Errno::ENOMEM.into()));
        assert!(!is_transient(Errno::NOENT.into()));
        assert!(!is_transient(anyhow!("set command")));
    }
}
