use agemem_core::entry::contains_credential;
use agemem_testkit::data::TextGenerator;

const PREFIXES: &str = "sk- sk-proj- sk-ant-api03- sk_live_ rk_test_ whsec_ AKIA ASIA ABSK AIza AQ. \
    ya29. GOCSPX- ghp_ gho_ ghs_ ghs_15368_ github_pat_ glpat- glrt- glrt-t1_ glwt- ABIA lin_api_ shpat_ hooks.slack.com/services/ gldt- gloas- xoxb- \
    xapp-1- hf_ npm_ gsk_ xai- pplx- r8_ nvapi- sb_secret_ pypi-AgE bedrock-api-key- \
    AGE-SECRET-KEY-1";

#[test]
fn contains_credential_finds_each_prefix_after_any_escape() {
    let contexts: [&[u8]; _] = [
        b"",
        b"key=",
        br"key\n",
        b"key%20",
        br"key\u0020",
        br"key\x20",
        b"\x1b[32m",
        br"\u001b[1;38;5;208m",
        br"\u001b[K",
        b"\0\xa3key\xd9\x41",
    ];
    for prefix in PREFIXES.split_whitespace() {
        for context in contexts {
            let text = [context, prefix.as_bytes(), "A1".repeat(24).as_bytes()].concat();
            assert!(contains_credential(&text), "{}", text.escape_ascii());
        }
    }
}

#[test]
fn contains_credential_finds_keys_urls_and_jwts() {
    for text in [
        "-----BEGIN RSA PRIVATE KEY-----",
        "-----BEGIN PGP PRIVATE KEY BLOCK-----",
        "postgresql+asyncpg://app:p%40ss@db:5432/app",
        "redis://:p@ss@cache",
        r#"{"url":"https:\/\/user:pass@host\/path"}"#,
        "jdbc:postgresql://db/app?user=app&password=x",
        "eyJ0eXAiOiJKV1QiLCJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.c2lnbmF0dXJl",
        "Authorization: Bearer 0123456789abcdef0123456789abcdef",
        "whsec_MfKQ9r8G+KYqrTwjUPD8/ILPZIo2LaLaSw==",
        r"whsec_Mf\/KQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw",
    ] {
        assert!(contains_credential(text.as_bytes()), "{text}");
    }
}

#[test]
fn contains_credential_finds_authorization_headers_in_any_notation() {
    let names = [
        "Authorization",
        "authorization",
        "Proxy-Authorization",
        "HTTP_AUTHORIZATION",
        "x-api-key",
        "X-API-Key",
    ];
    let values =
        ["Basic dXNlcjpwYXNz", "bearer 0123abcd", "TOKEN 0123abcd", "0123456789abcdef0123"];
    let separators: [&[u8]; _] = [
        b": ",
        b":",
        b"=",
        br#"": ""#,
        br#"\":\""#,
        b"'] = '",
        b"', b'",
        br#"" => ""#,
        br#"", "value": ""#,
        b"\xb2",
        b"\xd9\x41",
    ];
    for name in names {
        for separator in separators {
            for value in values {
                let text = [name.as_bytes(), separator, value.as_bytes()].concat();
                assert!(contains_credential(&text), "{}", text.escape_ascii());
            }
        }
    }
}

#[test]
fn contains_credential_ignores_similar_text() {
    for text in [
        "a task-list-of-things-to-do-today, and a private key",
        "see the FAQ.Frequently_asked_questions_about_caching_and_more",
        "https://example.com:8080/users/@name",
        r#"{"url":"http://localhost:8080","email":"a@example.com"}"#,
        "ssh://git@example.com:22/repository",
        "postgres://app:${PASSWORD}@db/app",
        "Authorization: Bearer $TOKEN",
        "Authorization: Bearer YOUR_API_KEY",
        "Authorization: Basic authentication is required",
        r#"{"Authorization": f"Bearer {accessToken1}", "x-api-key": "${ANTHROPIC_API_KEY_2026}"}"#,
        "authorization token refreshToken2",
        "https://example.com/authorization/0123456789abcdef0123",
        "authorization",
        "npm_config_registry and hf_hub_download",
        "iVBORw0KGgoAKIA0123456789ABCDEFGH",
    ] {
        assert!(!contains_credential(text.as_bytes()), "{text}");
    }
    let entries = TextGenerator::new(1).generate_transcript(500);
    assert!(!entries.iter().any(|entry| contains_credential(entry.as_bytes())));
}
