//! A read-only JSON index over the bytes of an entry.
//!
//! Unlike `serde_json::Value`, it copies no string, keeps byte ranges, and accepts lone surrogates
//! and any nesting depth. It checks the structure only as far as indexing needs.

use std::borrow::Cow;
use std::ops::Range;

use crate::tokens::TextCost;

/// One value or object key. Nodes are stored in document order.
struct Node {
    start: u32,
    end: u32,
    /// The index of the first node after this one's descendants.
    next_index: u32,
    has_escape: bool,
}

pub(super) struct Document<'a> {
    bytes: &'a [u8],
    nodes: Vec<Node>,
}

impl<'a> Document<'a> {
    /// Returns `None` unless `bytes` hold one value with balanced brackets and quotes.
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        u32::try_from(bytes.len()).ok()?;
        let mut nodes: Vec<Node> = Vec::with_capacity(64);
        // While a container is open, its `next_index` holds the index of its parent.
        let mut parent_index = u32::MAX;
        let mut offset = 0;
        while let Some(&byte) = bytes.get(offset) {
            let (start, index) = (offset as u32, nodes.len() as u32);
            let mut node = Node { start, end: start, next_index: index + 1, has_escape: false };
            offset += 1;
            match byte {
                b' ' | b'\t' | b'\n' | b'\r' | b',' | b':' => continue,
                b'{' | b'[' => node.next_index = std::mem::replace(&mut parent_index, index),
                b'}' | b']' => {
                    let container = nodes.get_mut(parent_index as usize)?;
                    container.end = offset as u32;
                    parent_index = std::mem::replace(&mut container.next_index, index);
                    continue;
                }
                b'"' => loop {
                    offset += memchr::memchr2(b'"', b'\\', bytes.get(offset..)?)? + 1;
                    if bytes[offset - 1] == b'"' {
                        break;
                    }
                    node.has_escape = true;
                    offset += 1;
                },
                b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => {
                    let is_scalar = |b: &&u8| b.is_ascii_alphanumeric() || b"+-.".contains(b);
                    offset += bytes[offset..].iter().take_while(is_scalar).count();
                }
                _ => return None,
            }
            node.end = offset as u32;
            nodes.push(node);
        }
        let is_one_value = nodes.first()?.next_index as usize == nodes.len();
        (parent_index == u32::MAX && is_one_value).then_some(Self { bytes, nodes })
    }

    pub(super) fn get_root(&self) -> Json<'_> {
        Json { document: self, index: 0 }
    }
}

/// A value in a [`Document`].
#[derive(Clone, Copy)]
pub(super) struct Json<'a> {
    document: &'a Document<'a>,
    index: u32,
}

impl<'a> Json<'a> {
    fn get_node(self) -> &'a Node {
        &self.document.nodes[self.index as usize]
    }

    pub(super) fn get_range(self) -> Range<usize> {
        self.get_node().start as usize..self.get_node().end as usize
    }

    fn get_source(self) -> &'a [u8] {
        &self.document.bytes[self.get_range()]
    }

    pub(super) fn is_object(self) -> bool {
        self.get_source()[0] == b'{'
    }

    pub(super) fn is_array(self) -> bool {
        self.get_source()[0] == b'['
    }

    pub(super) fn is_string(self) -> bool {
        self.get_source()[0] == b'"'
    }

    pub(super) fn is_null(self) -> bool {
        self.get_source()[0] == b'n'
    }

    fn iter_children(self) -> impl Iterator<Item = Self> {
        let (mut index, end_index) = (self.index + 1, self.get_node().next_index);
        std::iter::from_fn(move || {
            let child = (index < end_index).then_some(Self { index, ..self })?;
            index = child.get_node().next_index;
            Some(child)
        })
    }

    /// This value and every key and value inside it, in document order.
    pub(super) fn iter_subtree(self) -> impl Iterator<Item = Self> {
        (self.index..self.get_node().next_index).map(move |index| Self { index, ..self })
    }

    /// The elements of an array. Any other value has none.
    pub(super) fn iter_elements(self) -> impl Iterator<Item = Self> {
        self.iter_children().take_while(move |_| self.is_array())
    }

    /// The keys and values of an object, without the members that are null.
    pub(super) fn iter_members(self) -> impl Iterator<Item = (Cow<'a, [u8]>, Self)> {
        let mut children = self.iter_children().take_while(move |_| self.is_object());
        std::iter::from_fn(move || Some((children.next()?.decode_string(), children.next()?)))
            .filter(|(_, value)| !value.is_null())
    }

    /// The member `key`. A null member counts as absent, since SDKs dump unset fields as null.
    pub(super) fn get(self, key: &str) -> Option<Self> {
        if !self.is_object() {
            return None;
        }
        let mut children = self.iter_children();
        loop {
            let (name, value) = (children.next()?, children.next()?);
            let is_match = match name.get_node().has_escape {
                true => *name.decode_string() == *key.as_bytes(),
                false => {
                    name.get_range().len() == key.len() + 2 && name.get_text() == key.as_bytes()
                }
            };
            if is_match {
                return (!value.is_null()).then_some(value);
            }
        }
    }

    /// The first of `keys` that is present.
    pub(super) fn get_any(self, keys: &[&str]) -> Option<Self> {
        keys.iter().find_map(|key| self.get(key))
    }

    pub(super) fn get_path(self, keys: &[&str]) -> Option<Self> {
        keys.iter().try_fold(self, |value, key| value.get(key))
    }

    /// The decoded string member `key`, or an empty string.
    pub(super) fn get_string(self, key: &str) -> Cow<'a, [u8]> {
        self.get(key).map(Self::decode_string).unwrap_or_default()
    }

    /// The elements of the array member `key`.
    pub(super) fn iter_array(self, key: &str) -> impl Iterator<Item = Self> + use<'a> {
        self.get(key).into_iter().flat_map(Self::iter_elements)
    }

    pub(super) fn is_true(self, key: &str) -> bool {
        self.get(key).is_some_and(|value| value.get_source() == b"true")
    }

    /// The source of a scalar, without a string's quotes. Empty for a container.
    fn get_text(self) -> &'a [u8] {
        match self.get_source() {
            [b'"', text @ .., _] => text,
            [b'{' | b'[', ..] => &[],
            text => text,
        }
    }

    /// The text of a scalar in UTF-8. A lone surrogate becomes U+FFFD.
    pub(super) fn decode_string(self) -> Cow<'a, [u8]> {
        if !self.get_node().has_escape {
            return Cow::Borrowed(self.get_text());
        }
        let decode = |code_point| char::from_u32(code_point).unwrap_or(char::REPLACEMENT_CHARACTER);
        Cow::Owned(self.iter_code_points().map(decode).collect::<String>().into_bytes())
    }

    /// Adds each of [`Self::iter_code_points`] to `cost`, and runs of plain ASCII faster than that.
    pub(super) fn add_text_to(self, cost: &mut TextCost) {
        let mut text = self.get_text();
        while let rest @ [_, ..] = &text[cost.add_plain_prefix(text)..] {
            let (code_point, length) = decode_sequence(rest);
            cost.add_char(code_point);
            text = &rest[length..];
        }
    }

    /// The code points of a scalar's text, with escapes decoded.
    pub(super) fn iter_code_points(self) -> impl Iterator<Item = u32> {
        let (text, mut offset) = (self.get_text(), 0);
        std::iter::from_fn(move || {
            let byte = *text.get(offset)?;
            if byte.is_ascii() && byte != b'\\' {
                offset += 1;
                return Some(byte.into());
            }
            let (code_point, length) = decode_sequence(&text[offset..]);
            offset += length;
            Some(code_point)
        })
    }
}

/// Decodes the escape or multi-byte character at the start of `text` into a code point and a length.
#[inline]
fn decode_sequence(text: &[u8]) -> (u32, usize) {
    let append_bits = |high: u32, byte: u8| high << 6 | u32::from(byte & 0x3F);
    match *text {
        [b'\\', b'u', ..] => match (decode_utf16_escape(text), text.get(6..)) {
            (Some(high @ 0xD800..0xDC00), Some(rest))
                if let Some(low @ 0xDC00..0xE000) = decode_utf16_escape(rest) =>
            {
                (0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00), 12)
            }
            (Some(unit), _) => (unit, 6),
            (None, _) => (0xFFFD, 2),
        },
        [b'\\', b'n', ..] => (0x0A, 2),
        [b'\\', b't', ..] => (0x09, 2),
        [b'\\', b'r', ..] => (0x0D, 2),
        [b'\\', b'b', ..] => (0x08, 2),
        [b'\\', b'f', ..] => (0x0C, 2),
        [b'\\', byte, ..] => (byte.into(), 2),
        [a @ 0xC0..0xE0, b, ..] => (append_bits((a & 0x1F).into(), b), 2),
        [a @ 0xE0..0xF0, b, c, ..] => ([b, c].into_iter().fold((a & 0x0F).into(), append_bits), 3),
        [a @ 0xF0..=0xFF, b, c, d, ..] => {
            ([b, c, d].into_iter().fold((a & 7).into(), append_bits), 4)
        }
        _ => (0xFFFD, 1),
    }
}

fn decode_utf16_escape(text: &[u8]) -> Option<u32> {
    let digits = text.strip_prefix(b"\\u")?.get(..4)?;
    digits.iter().try_fold(0, |unit, digit| Some(unit << 4 | char::from(*digit).to_digit(16)?))
}
