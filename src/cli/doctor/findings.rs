//! Findings, printed as they are made.

use std::fmt::Display;

use anstyle::AnsiColor;
use anyhow::Result;
use indicatif::ProgressBar;
use serde::Serialize;

use crate::cli::output::{Format, plain, plain_lines, print, print_json, progress};

const MOST_ITEMS_SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case", const_into_str)]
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
    /// What has this fault, where there are many.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    items: Vec<String>,
}

pub struct Findings {
    format: Format,
    findings: Vec<Finding>,
    progress: ProgressBar,
}

impl Findings {
    pub fn new(format: Format) -> Self {
        Self { format, findings: Vec::new(), progress: progress("Checking...") }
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
        for problem in problems {
            self.fail(subject, problem);
        }
    }

    /// Reports what could not be read as not checked.
    pub fn unless_hidden<T>(&mut self, subject: &str, result: Result<T, impl Display>) -> Option<T> {
        result.map_err(|error| self.skip(subject, error)).ok()
    }

    /// One fault, with all that have it.
    pub fn cause(&mut self, subject: &str, all_clear: &str, advice: &str, items: Vec<String>) {
        if items.is_empty() {
            return self.ok(subject, all_clear);
        }
        self.push(Finding { verdict: Verdict::Fail, subject: subject.into(), message: advice.into(), items });
    }

    pub fn show_progress(&self, text: String) {
        self.progress.set_message(text);
    }

    fn add(&mut self, verdict: Verdict, subject: &str, message: impl Display) {
        self.push(Finding {
            verdict,
            subject: subject.into(),
            message: format!("{message:#}"),
            items: Vec::new(),
        });
    }

    fn push(&mut self, finding: Finding) {
        let Finding { verdict, subject, message, items } = &finding;
        if !self.format.json {
            let colour = match verdict {
                Verdict::Ok => AnsiColor::Green,
                Verdict::Skip => AnsiColor::Yellow,
                Verdict::Fail => AnsiColor::Red,
            };
            let style = colour.on_default();
            let label = format!("{:4}", verdict.into_str());
            let mut lines = vec![message.clone()];
            lines.extend(items.iter().take(MOST_ITEMS_SHOWN).map(|item| format!("- {item}")));
            if items.len() > MOST_ITEMS_SHOWN {
                lines.push(format!("and {} more, which --json lists", items.len() - MOST_ITEMS_SHOWN));
            }
            let message = plain_lines(&lines.join("\n"), "        ");
            self.progress
                .suspend(|| print(format!("{style}{label}{style:#}  {}: {message}", plain(subject))));
        }
        self.findings.push(finding);
    }

    /// Returns whether nothing failed.
    pub fn finish(self) -> Result<bool> {
        self.progress.finish_and_clear();
        if self.format.json {
            print_json(&self.findings)?;
        }
        Ok(self.findings.iter().all(|finding| finding.verdict != Verdict::Fail))
    }
}
