//! Writing for people and for programs.

use std::fmt::Display;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish};
use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Colours are left out unless the reader is a terminal that wants them. A reader that has gone, such as
/// `head`, is no error.
pub fn print(line: impl Display) {
    let _ = writeln!(anstream::stdout(), "{line}");
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    // Stripping colours also strips DEL, which JSON leaves unescaped, so this bypasses `print`.
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string_pretty(value)?);
    Ok(())
}

pub fn print_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows.into_iter().map(|row| row.map(|cell| plain(&cell))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    print(table.trim_fmt());
}

/// Names come from jobs, and must not steer the operator's terminal.
pub fn plain(text: &str) -> String {
    text.replace('\t', " ").replace(char::is_control, "\u{fffd}")
}

/// As [`plain`], for a message that may hold lines of HCL. Each line after the first gets `indent`.
pub fn plain_lines(text: &str, indent: &str) -> String {
    let lines: Vec<_> = text.lines().map(plain).collect();
    lines.join(&format!("\n{indent}"))
}

/// A line on standard error, if that is a terminal. It is cleared when the value is dropped.
#[must_use]
pub fn progress(text: &'static str) -> ProgressBar {
    let line = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear).with_message(text);
    line.enable_steady_tick(Duration::from_millis(100));
    line
}

/// The two largest units: `1h5m`.
pub fn span(seconds: u64) -> String {
    match seconds {
        0..60 => format!("{seconds}s"),
        60..3600 => format!("{}m{}s", seconds / 60, seconds % 60),
        3600..86_400 => format!("{}h{}m", seconds / 3600, seconds % 3600 / 60),
        _ => format!("{}d{}h", seconds / 86_400, seconds % 86_400 / 3600),
    }
}

/// As Nomad shortens ids.
pub fn short(id: &str) -> String {
    format!("{id:.8}")
}
