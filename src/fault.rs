//! A failure that callers branch on: will it pass, or must somebody act?

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Fault {
    pub cause: Cause,
    /// Says what happened and what to do. Never holds a secret.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub enum Cause {
    Unreachable,
    RateLimited,
    /// The JWT is half-written, old or expired. Nomad will write another.
    Jwt,
    Jwks,
    Clock,
    Unconfirmed,
    /// This node failed: a file could not be written, or a supervisor did not answer.
    Node,

    Tls,
    AclsDisabled,
    Identity,
    AuthMethod,
    BindingRule,
    Replication,
    Denied,
    BadRequest,
}

impl Cause {
    pub fn because(self, message: impl Into<String>) -> Fault {
        Fault { cause: self, message: message.into() }
    }
}

impl Fault {
    pub fn of_node(error: anyhow::Error) -> Self {
        Cause::Node.because(format!("{error:#}"))
    }

    /// Whether trying again can help with nobody changing anything.
    pub fn is_transient(&self) -> bool {
        use Cause::*;
        matches!(self.cause, Unreachable | RateLimited | Jwt | Jwks | Clock | Unconfirmed | Node)
    }
}
