//! The one list of credential patterns, which the client and the module both apply.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aho_corasick::packed::{Config, Searcher};

/// What must follow a pattern's prefix.
#[derive(Clone, Copy)]
enum Suffix {
    /// At least this many of `A-Z0-9`.
    Uppercase(usize),
    /// At least this many of `A-Za-z0-9`.
    Alphanumeric(usize),
    /// At least this many of `A-Za-z0-9_-`.
    Base64Url(usize),
    /// At least this many of `A-Za-z0-9_-.+/=%~\`: any token, also with JSON or URL escapes.
    Token(usize),
    /// `user:password@`, where the user may be empty.
    UserInfo,
    /// The value of the HTTP header whose name the prefix ends, in any notation.
    HeaderValue,
}

use Suffix::{Alphanumeric, Base64Url, HeaderValue, Token, Uppercase, UserInfo};

/// Patterns that count only at the start of a word: `task-list-for-the-next-release` has no key.
const WORD_START_PATTERNS: &[(&[&str], Suffix)] = &[
    // OpenAI, Anthropic, OpenRouter, DeepSeek
    (&["sk-"], Base64Url(20)),
    // Stripe
    (&["sk_live_", "sk_test_", "rk_live_", "rk_test_"], Alphanumeric(16)),
    // Webhook secrets of Stripe, and of Standard Webhooks, which are in base64
    (&["whsec_", "whsk_"], Token(16)),
    // AWS access keys and Bedrock API keys
    (&["AKIA", "ASIA", "ABIA", "ACCA"], Uppercase(16)),
    (&["ABSK"], Token(32)),
    // Google API keys, OAuth tokens and OAuth client secrets
    (&["AIza"], Base64Url(35)),
    (&["AQ."], Token(30)),
    (&["ya29."], Token(20)),
    (&["GOCSPX-"], Base64Url(20)),
    // GitHub. An installation token is `ghs_<app id>_<JWT>`.
    (&["ghp_", "gho_", "ghu_", "ghr_"], Alphanumeric(30)),
    (&["ghs_"], Token(30)),
    // GitLab
    (&["glpat-", "glptt-", "glrt-", "glrtr-", "gldt-", "gloas-", "glcbt-"], Base64Url(20)),
    (&["glft-", "glffct-", "glimt-", "glagent-", "glsoat-", "glwt-"], Base64Url(20)),
    // Slack
    (&["xoxa-", "xoxb-", "xoxc-", "xoxe-", "xoxp-", "xoxr-", "xoxs-", "xapp-"], Base64Url(10)),
    // Hugging Face, npm, Groq, xAI, Perplexity, Replicate, Notion, DigitalOcean
    (
        &["hf_", "npm_", "gsk_", "xai-", "pplx-", "r8_", "ntn_", "dop_v1_", "doo_v1_", "dor_v1_"],
        Alphanumeric(30),
    ),
    // NVIDIA, Pinecone, LangSmith, Tavily, Supabase, Atlassian, Vault
    (
        &["nvapi-", "pcsk_", "lsv2_", "tvly-", "sb_secret_", "sbp_", "ATATT3", "hvs.", "hvb."],
        Base64Url(30),
    ),
    // Linear, Shopify
    (&["lin_api_", "shpat_", "shpss_", "shpca_", "shppa_"], Alphanumeric(30)),
    // SendGrid
    (&["SG."], Token(66)),
];

/// Patterns that count at any offset.
const ANY_OFFSET_PATTERNS: &[(&[&str], Suffix)] = &[
    // PEM, OpenPGP and age private keys
    (&["PRIVATE KEY-----", "PRIVATE KEY BLOCK-----"], Token(0)),
    (&["AGE-SECRET-KEY-1"], Uppercase(30)),
    (&["sk-proj-", "sk-svcacct-", "sk-ant-", "sk-or-v1-"], Base64Url(40)),
    (&["github_pat_", "pypi-AgE"], Base64Url(22)),
    (&["bedrock-api-key-", "AccountKey="], Token(28)),
    // The payload of a JWT, and a JOSE header that starts `{"alg":`
    (&[".eyJ", "eyJhbGciOi"], Base64Url(8)),
    // Webhook URLs, whose path is the secret
    (&["hooks.slack.com/services/", "hooks.slack.com/workflows/"], Token(40)),
    // HTTP authorization
    (&["Bearer "], Token(32)),
    // The headers `Authorization` and `X-Api-Key`, without their most common letters
    (&["rization", "RIZATION", "pi-key", "pi-Key", "PI-Key", "PI-KEY"], HeaderValue),
    // A URL with a password, also with JSON's optional escapes
    (&["://", r":\/\/"], UserInfo),
    (&["?password=", "&password="], Token(1)),
];

/// The searcher looks for one substring of this length from each prefix: its anchor.
const ANCHOR_BYTES: usize = 3;

struct Pattern {
    prefix: &'static [u8],
    anchor_offset: usize,
    suffix: Suffix,
    needs_word_start: bool,
}

struct Scanner {
    searcher: Searcher,
    /// The patterns of each anchor, indexed by the searcher's pattern id.
    pattern_groups: Vec<Vec<Pattern>>,
}

/// An anchor ends in punctuation or an uppercase letter if the prefix allows. Those are rare in
/// text, so the searcher's SIMD filter has few false positives. Anchors share its 16 buckets by
/// their sorted index, so measure the scan after adding one.
fn find_anchor_offset(prefix: &[u8]) -> usize {
    let is_anchor = |window: &[u8]| {
        let last = window[ANCHOR_BYTES - 1];
        last.is_ascii_punctuation() || last.is_ascii_uppercase()
    };
    prefix.windows(ANCHOR_BYTES).position(is_anchor).unwrap_or(0)
}

impl Scanner {
    fn new() -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (table, needs_word_start) in [(WORD_START_PATTERNS, true), (ANY_OFFSET_PATTERNS, false)]
        {
            for &(prefixes, suffix) in table {
                for prefix in prefixes.iter().map(|prefix| prefix.as_bytes()) {
                    let anchor_offset = find_anchor_offset(prefix);
                    let group = groups.entry(&prefix[anchor_offset..][..ANCHOR_BYTES]).or_default();
                    group.push(Pattern { prefix, anchor_offset, suffix, needs_word_start });
                }
            }
        }
        let build_searcher = |config: &Config| config.builder().extend(groups.keys()).build();
        let searcher = build_searcher(Config::new().heuristic_pattern_limits(false))
            // The fallback for a CPU without SIMD.
            .or_else(|| build_searcher(Config::new().only_rabin_karp(true)))
            .expect("there are at most 128 anchors");
        Self { searcher, pattern_groups: groups.into_values().collect() }
    }
}

impl Pattern {
    fn matches_at(&self, bytes: &[u8], anchor_start: usize) -> bool {
        let Some(offset) = anchor_start.checked_sub(self.anchor_offset) else { return false };
        let (before, rest) = bytes.split_at(offset);
        rest.strip_prefix(self.prefix).is_some_and(|rest| self.suffix.matches(rest))
            && (!self.needs_word_start || is_word_boundary(before))
    }
}

impl Suffix {
    fn matches(self, bytes: &[u8]) -> bool {
        let starts_with = |length: usize, is_allowed: fn(&u8) -> bool| {
            bytes.get(..length).is_some_and(|run| run.iter().all(is_allowed))
        };
        match self {
            Uppercase(length) => {
                starts_with(length, |byte| matches!(byte, b'A'..=b'Z' | b'0'..=b'9'))
            }
            Alphanumeric(length) => starts_with(length, u8::is_ascii_alphanumeric),
            Base64Url(length) => {
                starts_with(length, |byte| byte.is_ascii_alphanumeric() || b"_-".contains(byte))
            }
            Token(length) => starts_with(length, is_token_byte),
            UserInfo => has_url_password(bytes),
            HeaderValue => has_header_secret(bytes),
        }
    }
}

fn is_token_byte(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || br"_-.+/=%~\".contains(byte)
}

/// Whether `bytes`, which follow a header's name, hold a secret after a scheme, or a long one without.
fn has_header_secret(bytes: &[u8]) -> bool {
    const SCHEMES: [&[u8]; 6] =
        [b"basic ", b"bearer ", b"token ", b"apikey ", b"key ", b"negotiate "];
    const MAX_SEPARATOR_BYTES: usize = 32;
    fn skip_separator(bytes: &[u8]) -> &[u8] {
        let length = match bytes {
            // The string length in MessagePack
            [0xd9, _, ..] => 2,
            _ => (bytes.iter().take(MAX_SEPARATOR_BYTES))
                .take_while(|byte| !byte.is_ascii_alphanumeric() && !b"$<{".contains(byte))
                .count(),
        };
        &bytes[length..]
    }
    let value = skip_separator(bytes);
    if bytes[..bytes.len() - value.len()].iter().all(|byte| b" _-./".contains(byte)) {
        return false;
    }
    // `{"name": "Authorization", "value": …}`, and Python's `b"…"`
    let value = match value {
        [b'v', b'a', b'l', b'u', b'e', rest @ ..] | [b'b', rest @ ..]
            if matches!(rest, [b'"' | b'\'' | b'\\' | b':', ..]) =>
        {
            skip_separator(rest)
        }
        _ => value,
    };
    let strip_scheme = |scheme: &&[u8]| {
        let (start, rest) = value.split_at_checked(scheme.len())?;
        start.eq_ignore_ascii_case(scheme).then_some(rest)
    };
    let (min_length, secret) =
        SCHEMES.iter().find_map(strip_scheme).map_or((20, value), |rest| (8, rest));
    let length = secret.iter().take(64).take_while(|byte| is_token_byte(byte)).count();
    let contains = |is_in_class: fn(&u8) -> bool| secret[1..length].iter().any(is_in_class);
    // A word, or a placeholder such as `YOUR_API_KEY`, has no digit and only one case.
    length >= min_length
        && (length >= 32
            || contains(u8::is_ascii_digit)
            || (contains(u8::is_ascii_uppercase) && contains(u8::is_ascii_lowercase)))
}

/// Whether the URL authority at the start of `bytes` has a non-empty password. A template such as
/// `${PASSWORD}` or `<password>` is not one.
fn has_url_password(bytes: &[u8]) -> bool {
    let is_delimiter = |byte: &u8| *byte <= b' ' || br#"/\"<>{}`"#.contains(byte);
    let authority = bytes.split(is_delimiter).next().unwrap_or_default();
    let user_info = &authority[..memchr::memrchr(b'@', authority).unwrap_or(0)];
    memchr::memchr(b':', user_info).is_some_and(|colon| colon + 1 < user_info.len())
}

/// Whether a word can start after `before`. Escapes and length prefixes may end in a letter or digit.
fn is_word_boundary(before: &[u8]) -> bool {
    match before {
        [] => true,
        [.., last] if !last.is_ascii_alphanumeric() => true,
        // `\n`, `%20`, `\x20`, `\040`, `\u0020`
        [.., b'\\', _] | [.., b'%', _, _] | [.., b'\\', b'x' | b'0', _, _] => true,
        [.., b'\\', b'u', _, _, _, _] => true,
        // The string length in MessagePack or Protocol Buffers
        [.., ..b' ' | 0x80.., _] => true,
        // An ANSI control sequence, such as `ESC [ 1 ; 32 m`
        [parameters @ .., _] => {
            let mut preceding = parameters.iter().rev().take(64);
            preceding.find(|byte| !matches!(byte, b'0'..=b'9' | b';' | b':' | b'?')) == Some(&b'[')
        }
    }
}

/// Whether `bytes` hold a private key, a JWT, a URL with a password, an HTTP authorization value or
/// a token with a known issuer's prefix. The time is linear in their length.
pub fn contains_credential(bytes: &[u8]) -> bool {
    static SCANNER: LazyLock<Scanner> = LazyLock::new(Scanner::new);
    let (scanner, mut offset) = (&*SCANNER, 0);
    while let Some(found) = scanner.searcher.find(&bytes[offset..]) {
        offset += found.start();
        let patterns = &scanner.pattern_groups[found.pattern().as_usize()];
        if patterns.iter().any(|pattern| pattern.matches_at(bytes, offset)) {
            return true;
        }
        offset += 1;
    }
    false
}
