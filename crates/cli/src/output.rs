//! Formatting: entries, JSON Lines, tables, bars and times.

use std::borrow::Cow;
use std::io::{self, IsTerminal, Write};
use std::sync::Once;
use std::time::SystemTime;

use agemem_client::{BINARY_MARKER, jsonl};
use anyhow::Result;
use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::value::RawValue;

/// An entry as JSON text without a line feed.
fn format_entry(body: &[u8]) -> Cow<'_, [u8]> {
    static BINARY_NOTICE: Once = Once::new();
    if body.first() == Some(&BINARY_MARKER) {
        BINARY_NOTICE
            .call_once(|| eprintln!(r#"binary entries are printed as {{"$binary":"<base64>"}}"#));
    }
    jsonl::format_entry(body)
}

/// Writes each control character but line feed and tab as its JSON escape, so that a terminal does
/// not execute stored text.
struct TerminalWriter<W> {
    terminal: W,
    /// Whether the last byte was 0xC2, which starts each of U+0080 to U+009F. It is not written yet.
    has_lead_byte: bool,
}

impl<W: Write> Write for TerminalWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut escaped = Vec::with_capacity(bytes.len());
        for &byte in bytes {
            match (std::mem::replace(&mut self.has_lead_byte, byte == 0xc2), byte) {
                (_, 0xc2) => {}
                (_, b'\n' | b'\t') => escaped.push(byte),
                (true, 0x80..0xa0) | (_, ..0x20 | 0x7f) => write!(escaped, "\\u{byte:04x}")?,
                (true, _) => escaped.extend([0xc2, byte]),
                (false, _) => escaped.push(byte),
            }
        }
        self.terminal.write_all(&escaped).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.terminal.flush()
    }
}

/// A pipe or a file gets the exact bytes.
pub(crate) fn escape_if_terminal(stream: impl Write + IsTerminal + 'static) -> Box<dyn Write> {
    match stream.is_terminal() {
        true => Box::new(TerminalWriter { terminal: stream, has_lead_byte: false }),
        false => Box::new(stream),
    }
}

pub(crate) fn print_entries(
    bodies: impl IntoIterator<Item: AsRef<[u8]>>,
    output: &mut dyn Write,
) -> io::Result<()> {
    bodies.into_iter().try_for_each(|body| {
        output.write_all(&format_entry(body.as_ref()))?;
        output.write_all(b"\n")
    })
}

/// Stored JSON or binary data as a field of a line, with its numbers and key order unchanged.
pub(crate) fn to_raw_json(body: impl AsRef<[u8]>) -> Result<Box<RawValue>> {
    Ok(serde_json::from_slice(&format_entry(body.as_ref()))?)
}

pub(crate) fn print_json_line(record: &impl Serialize, output: &mut dyn Write) -> Result<()> {
    Ok(writeln!(output, "{}", serde_json::to_string(record)?)?)
}

pub(crate) fn format_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
    is_markdown: bool,
) -> String {
    let mut table = Table::new();
    table.load_style(if is_markdown { presets::ASCII_MARKDOWN } else { presets::NOTHING });
    table.set_header(header).add_rows(rows).trim_fmt()
}

/// A bar of up to 30 cells, for a fraction from 0 to 1.
pub(crate) fn format_bar(fraction: f64) -> String {
    "█".repeat((fraction * 30.0).round() as usize)
}

pub(crate) fn format_percentage(fraction: f64) -> String {
    format!("{:.1}%", fraction * 100.0)
}

pub(crate) fn format_duration(seconds: f64) -> String {
    match seconds {
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

pub(crate) fn format_timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

pub(crate) fn format_precise_timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_micros(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

/// Escapes control characters, so that `text` is one tab-separated field.
pub(crate) fn escape_field(text: &str) -> String {
    let escape_character = |character: char| match character.is_control() {
        true => character.escape_default().to_string(),
        false => character.into(),
    };
    text.chars().map(escape_character).collect()
}

/// It is drawn on stderr, if that is a terminal.
pub(crate) fn create_progress_bar(length: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}% {eta}")
        .expect("the template is valid");
    ProgressBar::new(length).with_style(style).with_finish(ProgressFinish::AndClear)
}
