//! Nomad's own tokens, kept by the relay. The jobs run in Docker, and Nomad has ACLs.

/// Like `e2e!`, but the suite runs only the first version, and `scripts/test --full` the others too.
macro_rules! e2e_spread {
    ($name:ident, $usual:ident $(, $other:ident)+) => {
        mod $name {
            #[test]
            fn $usual() {
                crate::support::isolated(stringify!($usual), super::$name);
            }
            $(
                #[test]
                #[ignore = "scripts/test --full runs it"]
                fn $other() {
                    crate::support::isolated(stringify!($other), super::$name);
                }
            )+
        }
    };
}

pub mod fixtures;

mod crowd;
mod fidelity;
mod guards;
mod mesh;
mod operations;
mod reach;
mod services;
mod task_tokens;
