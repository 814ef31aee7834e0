//! Transcripts as people save them: JSON Lines with CRLF, a byte order mark, blank lines or no
//! final line break, or one JSON array of objects.
//!
//! Two lines do not stand for themselves: `{"$binary":"<base64>"}`, and an array of objects that is
//! the only line. A JSON entry of either form is escaped by one leading space.

use std::borrow::Cow;
use std::io::{self, BufRead, Read};

use agemem_core::entry;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;

use crate::error::ensure_valid;
use crate::{BINARY_MARKER, Error, NewEntry, Result};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const BINARY_PREFIX: &[u8] = br#"{"$binary":""#;
const BINARY_SUFFIX: &[u8] = br#""}"#;
/// The largest binary entry in base64, with its prefix and suffix.
const MAX_LINE_BYTES: usize = entry::MAX_BYTES / 3 * 4 + 32;

/// One entry of a file.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Line {
    /// The number of the line on which it ends, from 1.
    pub number: u64,
    /// The offset of its end in the file.
    pub end_offset: u64,
    /// The bytes to store.
    pub body: Bytes,
}

impl Line {
    /// The entry to store.
    pub fn into_entry(self) -> NewEntry {
        match &*self.body {
            [BINARY_MARKER, data @ ..] => NewEntry::from_binary(data),
            _ => NewEntry::new(self.body),
        }
    }
}

/// Names the format of a file that starts with `start`, if that is not UTF-8 text.
fn identify_other_format(start: &[u8]) -> Option<&'static str> {
    match start {
        [0x1f, 0x8b, ..] => Some("compressed with gzip: decompress it"),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Some("compressed with zstd: decompress it"),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Some("compressed with xz: decompress it"),
        [b'B', b'Z', b'h', ..] => Some("compressed with bzip2: decompress it"),
        [b'P', b'K', 3, 4, ..] => Some("a zip archive: extract it"),
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => Some("UTF-32: save it as UTF-8"),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [1..=255, 0, ..] | [0, 1..=255, ..] => {
            Some("UTF-16: save it as UTF-8")
        }
        _ => None,
    }
}

/// The entries of `input`. An error names the line and the cause.
pub fn read_lines<'a>(mut input: impl BufRead + 'a) -> Box<dyn Iterator<Item = Result<Line>> + 'a> {
    let mut start = Vec::new();
    let is_single_line = match read_first_line(&mut input, &mut start) {
        Ok(is_single_line) => is_single_line,
        Err(cause) => return Box::new(std::iter::once(Err(to_read_error(1, cause)))),
    };
    let text = start.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&start);
    let first_line =
        text.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default();
    let is_complete = || entry::validate_syntax(first_line).is_ok();
    let is_lone_array = is_single_line && is_array_of_objects(first_line);
    let is_escaped = is_lone_array && text.starts_with(b" ") && is_complete();
    let is_array = text == b"[]"
        || first_line.trim_ascii() == b"["
        || (is_lone_array && !is_escaped)
        || (is_array_of_objects(first_line) && !is_complete());
    let input = io::Cursor::new(start).chain(input);
    if is_array {
        let mut reader = ArrayReader { bytes: input.bytes(), number: 1, offset: 0, depth: 0 };
        return Box::new(std::iter::from_fn(move || reader.read_element().transpose()));
    }
    Box::new(read_raw_lines(input, MAX_LINE_BYTES).map(move |line| decode_line(line?, is_escaped)))
}

/// Reads to the end of the second line that is not blank. Returns whether there is none.
fn read_first_line(input: impl BufRead, buffer: &mut Vec<u8>) -> io::Result<bool> {
    let (mut input, mut line_count) = (input.take(MAX_LINE_BYTES as u64), 0);
    while line_count < 2
        && let byte_count @ 1.. = input.read_until(b'\n', buffer)?
    {
        let line = &buffer[buffer.len() - byte_count..];
        let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
        line_count += usize::from(!line.trim_ascii().is_empty());
    }
    Ok(line_count < 2)
}

fn to_read_error(line_number: u64, cause: io::Error) -> Error {
    Error::Invalid(format!("line {line_number} is unreadable ({cause})"))
}

/// Whether a file with only this line is read as the array's elements, unless it is escaped.
pub fn is_array_of_objects(line: &[u8]) -> bool {
    let elements = line.trim_ascii_start().strip_prefix(b"[");
    elements.is_some_and(|elements| elements.trim_ascii_start().starts_with(b"{"))
}

/// The data of a line that is a binary entry, or the escaped JSON entry of that form.
fn decode_binary(line: &[u8]) -> Option<Vec<u8>> {
    let text = line.trim_ascii().strip_prefix(BINARY_PREFIX)?.strip_suffix(BINARY_SUFFIX)?;
    BASE64_STANDARD.decode(text).ok().filter(|data| data.len() <= entry::MAX_BYTES)
}

fn decode_line(mut line: Line, is_escaped: bool) -> Result<Line> {
    match decode_binary(&line.body) {
        Some(data) if !line.body.starts_with(b" ") => {
            return Ok(Line { body: [&[BINARY_MARKER], &*data].concat().into(), ..line });
        }
        None if !is_escaped => {}
        _ => line.body = line.body.slice(1..),
    }
    validate_line(line)
}

fn validate_line(line: Line) -> Result<Line> {
    let Err(cause) = entry::validate_json(&line.body) else { return Ok(line) };
    let has_bare_carriage_return = line.body.contains(&b'\r') && str::from_utf8(&line.body).is_ok();
    let hint = if has_bare_carriage_return { ": lines must end in LF or CRLF" } else { "" };
    Err(Error::Invalid(format!("line {} is {cause}{hint}", line.number)))
}

/// Splits one JSON array into its elements, in bounded memory.
struct ArrayReader<R> {
    bytes: io::Bytes<R>,
    number: u64,
    offset: u64,
    /// The number of open brackets, with that of the array.
    depth: usize,
}

impl<R: BufRead> ArrayReader<R> {
    fn read_byte(&mut self) -> Result<Option<u8>> {
        let byte =
            self.bytes.next().transpose().map_err(|cause| to_read_error(self.number, cause))?;
        self.offset += u64::from(byte.is_some());
        self.number += u64::from(byte == Some(b'\n'));
        Ok(byte)
    }

    /// The next element, without the whitespace between its tokens.
    fn read_element(&mut self) -> Result<Option<Line>> {
        let is_first = self.offset == 0;
        if is_first {
            while self.read_byte()?.is_some_and(|byte| byte != b'[') {}
            self.depth = 1;
        }
        let is_scalar = |byte: &u8| !br#"[]{},:""#.contains(byte);
        let (mut body, mut is_in_string, mut is_escaped, mut follows_space) =
            (Vec::new(), false, false, false);
        while body.len() <= entry::MAX_BYTES {
            let Some(byte) = self.read_byte()? else {
                ensure_valid!(self.depth == 0, "line {} ends inside the JSON array", self.number);
                return Ok(None);
            };
            match byte {
                _ if is_in_string => {
                    is_in_string = is_escaped || byte != b'"';
                    is_escaped = !is_escaped && byte == b'\\';
                }
                b' ' | b'\t' | b'\r' | b'\n' => {
                    follows_space = true;
                    continue;
                }
                _ if self.depth == 0 => {
                    return Err(Error::Invalid(format!(
                        "line {} has text after the JSON array",
                        self.number
                    )));
                }
                b',' | b']' if self.depth == 1 => {
                    self.depth = usize::from(byte == b',');
                    if is_first && self.depth == 0 && body.is_empty() {
                        continue;
                    }
                    break;
                }
                b'"' => is_in_string = true,
                b'[' | b'{' => self.depth += 1,
                b']' | b'}' if self.depth > 1 => self.depth -= 1,
                // `1 2` must not become `12`.
                _ if follows_space && is_scalar(&byte) && body.last().is_some_and(is_scalar) => {
                    body.push(b' ')
                }
                _ => {}
            }
            follows_space = false;
            body.push(byte);
        }
        validate_line(Line { number: self.number, end_offset: self.offset, body: body.into() })
            .map(Some)
    }
}

/// The lines of `input` that are not blank. A line is cut off shortly after `max_bytes`.
pub(crate) fn read_raw_lines(
    mut input: impl BufRead,
    max_bytes: usize,
) -> impl Iterator<Item = Result<Line>> {
    let (mut number, mut end_offset, mut buffer) = (0, 0, Vec::new());
    std::iter::from_fn(move || {
        loop {
            number += 1;
            buffer.clear();
            // The allowance is for a byte order mark and a line ending.
            match input.by_ref().take(max_bytes as u64 + 8).read_until(b'\n', &mut buffer) {
                Ok(0) => return None,
                Ok(byte_count) => end_offset += byte_count as u64,
                Err(cause) => return Some(Err(to_read_error(number, cause))),
            }
            if let Some(format) = identify_other_format(&buffer).filter(|_| number == 1) {
                return Some(Err(Error::Invalid(format!("the file is {format}"))));
            }
            let mut body = buffer.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&buffer);
            while let [rest @ .., b'\n' | b'\r'] = body {
                body = rest;
            }
            if !body.trim_ascii().is_empty() {
                return Some(Ok(Line { number, end_offset, body: Bytes::copy_from_slice(body) }));
            }
        }
    })
}

/// An entry as one line of JSON. A line feed, which can only lie between tokens, becomes a space.
pub fn format_entry(body: &[u8]) -> Cow<'_, [u8]> {
    if let [BINARY_MARKER, data @ ..] = body {
        return [BINARY_PREFIX, BASE64_STANDARD.encode(data).as_bytes(), BINARY_SUFFIX]
            .concat()
            .into();
    }
    let escape = decode_binary(body).map(|_| b' ');
    if escape.is_none() && !body.contains(&b'\n') {
        return body.into();
    }
    let replace_line_feed = |byte: &u8| if *byte == b'\n' { b' ' } else { *byte };
    escape.into_iter().chain(body.iter().map(replace_line_feed)).collect()
}
