//! Token estimate for text, without a vocabulary.
//!
//! A character costs an amount that depends on its class and on the class of the character before
//! it, because a BPE tokenizer mostly splits where the class changes. Non-ASCII characters add an
//! amount for their script. The amounts are a least-squares fit to `o200k_base`.

/// Costs are in hundredths of a token.
pub(crate) const COST_PER_TOKEN: u64 = 100;

#[derive(Clone, Copy)]
enum CharClass {
    LowercaseVowel,
    LowercaseConsonant,
    Uppercase,
    Digit,
    Space,
    Newline,
    Punctuation,
    NonAscii,
}

/// Indexed by the previous character's class, then by the current character's class.
const TRANSITION_COSTS: [[u8; 8]; 8] = [
    [12, 0, 84, 87, 71, 101, 61, 83],
    [17, 26, 57, 106, 32, 116, 45, 0],
    [0, 41, 12, 148, 48, 98, 95, 0],
    [87, 105, 142, 26, 153, 99, 87, 80],
    [28, 0, 32, 134, 2, 10, 43, 0],
    [89, 100, 100, 95, 86, 8, 100, 56],
    [24, 73, 73, 102, 82, 0, 18, 10],
    [0, 0, 58, 100, 27, 79, 81, 0],
];

const ASCII_CLASSES: [CharClass; 128] = {
    let mut classes = [CharClass::Punctuation; 128];
    let mut byte = 0u8;
    while byte < 128 {
        classes[byte as usize] = match byte {
            b'a' | b'e' | b'i' | b'o' | b'u' => CharClass::LowercaseVowel,
            b'a'..=b'z' => CharClass::LowercaseConsonant,
            b'A'..=b'Z' => CharClass::Uppercase,
            b'0'..=b'9' => CharClass::Digit,
            b' ' | b'\t' => CharClass::Space,
            b'\n' | b'\r' => CharClass::Newline,
            _ => CharClass::Punctuation,
        };
        byte += 1;
    }
    classes
};

/// The first range that holds `code_point` applies.
fn get_script_cost(code_point: u32) -> u64 {
    match code_point {
        0x80..=0x36F => 95,    // Latin with diacritics
        0x370..=0x3FF => 33,   // Greek
        0x410..=0x44F => 22,   // The Russian alphabet
        0x400..=0x52F => 148,  // Other Cyrillic letters, which mark a costlier language
        0x530..=0x6FF => 30,   // Armenian, Hebrew, Arabic
        0x900..=0xDFF => 33,   // Indic scripts
        0xE00..=0xE7F => 37,   // Thai
        0x1000..=0x10FF => 29, // Myanmar, Georgian
        0x1780..=0x17FF => 60, // Khmer
        0x1E00..=0x1EFF => 15, // Vietnamese
        0x2500 | 0x2550 => 10, // Horizontal box-drawing lines, which come in runs
        0x2000..=0x2BFF => 60, // Punctuation and symbols
        0x3040..=0x30FF => 59, // Kana
        0x4E00..=0x9FFF => 74, // Han
        0xAC00..=0xD7AF => 54, // Hangul
        0x3000..=0xFFFF => 68, // CJK punctuation and full-width forms
        0x10000.. => 175,      // Emoji
        _ => 100,
    }
}

/// Accumulates the cost of one text.
pub(crate) struct TextCost {
    cost: u64,
    previous_class: CharClass,
}

impl TextCost {
    pub(crate) fn new() -> Self {
        Self { cost: 0, previous_class: CharClass::Newline }
    }

    pub(crate) fn get_total(&self) -> u64 {
        self.cost
    }

    /// Adds the bytes of `text` before the first that is a backslash or not ASCII, and returns their count.
    pub(crate) fn add_plain_prefix(&mut self, text: &[u8]) -> usize {
        let (mut cost, mut previous_class, mut byte_count) = (self.cost, self.previous_class, 0);
        for byte in text.iter().take_while(|byte| byte.is_ascii() && **byte != b'\\') {
            let class = ASCII_CLASSES[usize::from(*byte)];
            cost += u64::from(TRANSITION_COSTS[previous_class as usize][class as usize]);
            (previous_class, byte_count) = (class, byte_count + 1);
        }
        (self.cost, self.previous_class) = (cost, previous_class);
        byte_count
    }

    #[inline]
    pub(crate) fn add_char(&mut self, code_point: u32) {
        let class = match ASCII_CLASSES.get(code_point as usize) {
            Some(class) => *class,
            None => {
                self.cost += get_script_cost(code_point);
                CharClass::NonAscii
            }
        };
        self.cost += u64::from(TRANSITION_COSTS[self.previous_class as usize][class as usize]);
        self.previous_class = class;
    }
}
