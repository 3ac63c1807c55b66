//! Findings, printed as they are made.

use std::fmt::Display;
use std::io::IsTerminal;

use anyhow::Result;
use serde::Serialize;

use crate::cli::output::{Format, plain, print, print_json, progress};
use crate::word::word;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    /// It could not be checked from here.
    Skip,
    Fail,
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    subject: String,
    message: String,
}

pub struct Findings {
    format: Format,
    findings: Vec<Finding>,
}

impl Findings {
    pub fn new(format: Format) -> Self {
        progress("Checking...");
        Self { format, findings: Vec::new() }
    }

    pub fn ok(&mut self, subject: &str, message: impl Display) {
        self.add(Verdict::Ok, subject, message);
    }

    pub fn skip(&mut self, subject: &str, message: impl Display) {
        self.add(Verdict::Skip, subject, message);
    }

    pub fn fail(&mut self, subject: &str, message: impl Display) {
        self.add(Verdict::Fail, subject, message);
    }

    /// Reports a failure, and leaves it to the caller to say what a success means.
    pub fn require<T>(&mut self, subject: &str, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.fail(subject, error)).ok()
    }

    pub fn all_clear_or(&mut self, subject: &str, all_clear: &str, problems: Vec<String>) {
        if problems.is_empty() {
            self.ok(subject, all_clear);
        }
        problems.into_iter().for_each(|problem| self.fail(subject, problem));
    }

    fn add(&mut self, verdict: Verdict, subject: &str, message: impl Display) {
        let finding = Finding { verdict, subject: subject.into(), message: format!("{message:#}") };
        if !self.format.json {
            let label = format!("{:4}", word(verdict));
            let colour = match verdict {
                Verdict::Ok => 32,
                Verdict::Skip => 33,
                Verdict::Fail => 31,
            };
            let is_coloured = std::io::stdout().is_terminal() && crate::env::variable("NO_COLOR").is_none();
            let label = if is_coloured { format!("\x1b[{colour}m{label}\x1b[0m") } else { label };
            let lines: Vec<_> = finding.message.lines().map(plain).collect();
            progress("");
            print(format!("{label}  {}: {}", plain(subject), lines.join("\n        ")));
            progress("Checking...");
        }
        self.findings.push(finding);
    }

    /// Returns whether nothing failed.
    pub fn finish(self) -> Result<bool> {
        progress("");
        if self.format.json {
            print_json(&self.findings)?;
        }
        Ok(self.findings.iter().all(|finding| finding.verdict != Verdict::Fail))
    }
}
