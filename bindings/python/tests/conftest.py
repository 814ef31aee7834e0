"""The tests run under `agemem-lab with`, which starts both servers and sets their URLs."""

import os
import uuid

import pytest
from helpers import CLIENT_OPTIONS, BlockingProxy, create_database

import agemem

os.environ["OPENAI_AGENTS_DISABLE_TRACING"] = "1"


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def name():
    """A unique name, which is also the tenant of the clients below."""
    return uuid.uuid4().hex


@pytest.fixture
def client(name):
    with agemem.Client(**CLIENT_OPTIONS).tenant(name) as client:
        yield client


@pytest.fixture
def async_client(client):
    return agemem.AsyncClient.from_client(client)


@pytest.fixture(params=["blocking", "asyncio"])
def each_client(request, client, async_client):
    """Runs a test once on `Client` and once on `AsyncClient`."""
    return client if request.param == "blocking" else BlockingProxy(async_client)


@pytest.fixture
def empty_database_url(name):
    return create_database(f"test_{name}")
