"""The fixtures, in a separate pytest process, as a project that depends on agemem uses them."""

import os
import subprocess
import sys
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import agemem

USER_TESTS = """
import asyncio
import os

import pytest

import agemem


@pytest.mark.parametrize("run_index", range(2))
def test_isolation(agemem_client, agemem_options, run_index):
    assert agemem_client.sessions() == [] and agemem_client.list_tenants() == []
    assert agemem_client.session("chat").items(level="cached") == []
    agemem_client.session("chat").append([run_index])
    agemem_client.tenant("acme").remember("tea")

    async def read_items():
        async with agemem.AsyncClient(**agemem_options) as client:
            return await client.session("chat").items(), client.stats()

    items, stats = asyncio.run(read_items())
    assert items == [run_index]
    assert stats["tails_from_cache"] == int(os.environ["EXPECTED_REDIS_READS"])
"""


def run_user_tests(directory: Path, **variables: str) -> str:
    """The output of pytest, once it has left no file in its TMPDIR."""
    (directory / "test_user.py").write_text(USER_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    if not entry_points(group="pytest11", name="agemem"):
        command += ["-p", "agemem.pytest_plugin"]
    with tempfile.TemporaryDirectory() as temp_directory:
        # Under root, Postgres runs as another user.
        os.chmod(temp_directory, 0o755)
        environment = os.environ | {
            "TMPDIR": temp_directory,
            "PYTHONPATH": str(Path(agemem.__file__).parents[1]),
            "PGSSLMODE": "require",
            **variables,
        }
        result = subprocess.run(command, cwd=directory, env=environment, capture_output=True)
        assert os.listdir(temp_directory) == []
    return (result.stdout + result.stderr).decode()


def test_agemem_client_isolates_tests(tmp_path: Path) -> None:
    output = run_user_tests(tmp_path, EXPECTED_REDIS_READS="1")
    assert "2 passed" in output and "was not found" not in output, output


def test_agemem_client_reports_missing_module(tmp_path: Path) -> None:
    is_installed = Path("/usr/lib/redis/modules/libagemem.so").exists()
    output = run_user_tests(tmp_path, AGEMEM_MODULE="", EXPECTED_REDIS_READS=str(int(is_installed)))
    assert "2 passed" in output and ("was not found" in output) != is_installed, output


def test_agemem_client_names_missing_server_program(tmp_path: Path) -> None:
    output = run_user_tests(tmp_path, AGEMEM_REDIS_SERVER=str(tmp_path / "missing"))
    assert "2 errors" in output and "Install Redis 7" in output, output
