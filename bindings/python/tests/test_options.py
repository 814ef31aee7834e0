"""Client options and the configuration file."""

import pytest
from helpers import CLIENT_OPTIONS

import agemem


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"pool_size": 10**12}, "pool_size=1000000000000"),
        ({"statement_timeout": 0}, "statement_timeout"),
        ({"ttl": 1}, "ttl"),
        ({"config": "missing.json5"}, "missing.json5"),
    ],
)
def test_invalid_option_is_named(options, pattern):
    with pytest.raises(agemem.InvalidError, match=pattern):
        agemem.Client(**options)


@pytest.mark.parametrize(
    "options", [{"pool_size": "4"}, {"key_prefix": 1}, {"database_url": 5}, {"config": 5}]
)
def test_option_of_wrong_type_raises_type_error(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        agemem.Client(**options)


def test_negative_option_raises_overflow_error():
    with pytest.raises(OverflowError, match="local_cache_bytes=-1"):
        agemem.Client(local_cache_bytes=-1)


def test_config_expands_variables_and_warns_of_unknown_key(tmp_path, name, caplog):
    (tmp_path / "config").write_text("""{session: {storage: {
        backend: "postgres", cache: "redis",
        databaseUrl: "${DATABASE_URL}", redisUrl: "${REDIS_URL}",
        redis: {ttlSeconds: 1200.0, ttlSecond: 5},
    }}}""")
    client = agemem.Client(config=tmp_path / "config", **CLIENT_OPTIONS).tenant(name)
    assert client.remember("tea").cached_until is not None
    assert "session.storage.redis.ttlSecond" in caplog.text


def test_deeply_nested_config_is_refused(tmp_path):
    (tmp_path / "config").write_text("{a:" * 200_000 + "1" + "}" * 200_000)
    with pytest.raises(agemem.InvalidError, match="nested deeper"):
        agemem.Client(config=tmp_path / "config")
