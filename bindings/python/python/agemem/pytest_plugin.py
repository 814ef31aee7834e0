"""pytest fixtures on a private Postgres and Redis. Installing agemem registers them.

The servers start when a test first requests a fixture, and stop when pytest ends. Redis loads the
module named by AGEMEM_MODULE, or else /usr/lib/redis/modules/libagemem.so if that exists.
"""

from collections.abc import Iterator
from typing import TypedDict

import pytest

from . import Client, _native

_MODULE_MISSING = pytest.StashKey[bool]()


class ConnectionOptions(TypedDict):
    """Keyword arguments for `Client`, `AsyncClient` and every `from_url`."""

    database_url: str
    redis_url: str
    key_prefix: str


@pytest.fixture(scope="session")
def _agemem_servers(pytestconfig: pytest.Config) -> Iterator[_native.DevelopmentServers]:
    servers = _native.DevelopmentServers()
    pytestconfig.stash[_MODULE_MISSING] = not servers.has_module()
    yield servers
    servers.stop_servers()


@pytest.fixture
def agemem_options(_agemem_servers: _native.DevelopmentServers) -> Iterator[ConnectionOptions]:
    """The options of an empty database and a Redis key prefix that no other test uses."""
    database = _agemem_servers.create_database()
    yield {
        "database_url": _agemem_servers.get_database_url(database),
        "redis_url": _agemem_servers.get_redis_url(),
        "key_prefix": database,
    }
    _agemem_servers.drop_database(database)


@pytest.fixture
def agemem_client(agemem_options: ConnectionOptions) -> Iterator[Client]:
    """A connected client on `agemem_options`. `AsyncClient.from_client` gives its asyncio form."""
    with Client(**agemem_options) as client:
        client.ready()
        yield client


def pytest_terminal_summary(
    terminalreporter: "pytest.TerminalReporter", config: pytest.Config
) -> None:
    if config.stash.get(_MODULE_MISSING, False):
        terminalreporter.write_line(
            "agemem: libagemem.so was not found, so Redis ran without the module and clients used "
            "Postgres alone. Set AGEMEM_MODULE to its path."
        )
