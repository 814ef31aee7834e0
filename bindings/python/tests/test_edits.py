"""Entries by id, and writes that combine changes."""

import pytest

import agemem
from agemem import Entry, SessionWrite


def test_entries_are_read_updated_and_removed_by_id(each_client):
    session = each_client.session("s")
    session.append([Entry(index, id=f"e{index}") for index in range(5)])
    stored = session.get_entry("e1")
    session.update_entry("e1", {"is_approved": True})
    session.remove_entries(["e0", "missing"])
    session.truncate(from_id="e3", entries=[9], row={"title": "t"}, expected_row_version=0)
    snapshot, updated = session.snapshot(), session.get_entry("e1")
    assert (snapshot.items, snapshot.row.value) == ([{"is_approved": True}, 2, 9], {"title": "t"})
    assert (updated.seq, updated.created_at, session.get_entry("e0")) == (
        1,
        stored.created_at,
        None,
    )
    with pytest.raises(agemem.NotFoundError, match="e0"):
        session.update_entry("e0", 1)
    for call in (session.erase, lambda **options: session.append([1], **options)):
        with pytest.raises(agemem.ConflictError):
            call(expected_row_version=0)
    assert session.erase(expected=snapshot.cursor, expected_row_version=snapshot.row.version)
    for call in (
        session.truncate,
        lambda: session.remove_entries("e1"),
        lambda: session.update_entry(None, 1),
    ):
        with pytest.raises(TypeError):
            call()


def test_write_sessions_is_one_transaction(each_client):
    writes = {"a": SessionWrite(entries=[1]), "b": SessionWrite(row={}, expected_row_version=7)}
    with pytest.raises(agemem.ConflictError):
        each_client.write_sessions(writes)
    assert each_client.sessions() == []
    cursors = each_client.write_sessions(writes | {"b": SessionWrite(entries=[1, 2], parent="a")})
    assert ([cursor.seq for cursor in cursors], each_client.sessions(parent="a")[0].id) == (
        [1, 2],
        "b",
    )


def test_modify_starts_again_after_another_write(each_client, client):
    def build_write(snapshot):
        if snapshot.row is None:
            client.session("s").set_row(10)
        return SessionWrite(row=snapshot.row.value + 1 if snapshot.row else 0)

    each_client.session("s").modify(build_write, limit=0)
    assert client.session("s").row().value == 11
