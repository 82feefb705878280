import json
import socket
import sqlite3
from contextlib import closing
from pathlib import Path

from tests.support import ids, text


def audit_log():
    with closing(sqlite3.connect("dedup.db")) as connection:
        return connection.execute("SELECT actor, action, subject, scope FROM audit").fetchall()


def test_a_key_is_printed_alone_and_never_stored(dedup):
    key, end = dedup("tenant", "add", "acme").split("\n")
    assert (len(key), end) == (54, "")
    assert key[12:].encode() not in Path("dedup.db").read_bytes()
    assert key[:12] in dedup("tenant", "list")
    assert key not in dedup("tenant", "list", "--json")


def test_the_list_follows_rotation_and_revocation(dedup):
    assert dedup("tenant", "list", "--json").strip() == "[]"
    assert not Path("dedup.db").exists()
    for who in ("acme", "--admin"):
        dedup("tenant", "add", who)
    dedup("tenant", "rotate", "acme", "--grace", 600)
    dedup("tenant", "revoke", "--admin")
    acme, admin = json.loads(dedup("tenant", "list", "--json"))
    assert [key["expires_at"] is None for key in acme["keys"]] == [False, True]
    assert admin == {"name": "admin", "keys": []}
    assert "revoked" in dedup("tenant", "list")
    assert [row[1] for row in audit_log()] == ["add", "add", "rotate", "revoke"]


def test_bad_names_are_refused(dedup):
    assert "does not exist" in dedup("tenant", "revoke", "acme", "--db", "typo.db", fails=True)
    assert "--admin" in dedup("tenant", "add", "admin", fails=True)
    assert "can't be printed" in dedup("tenant", "add", "a\x1b[0m", fails=True)
    assert not list(Path().iterdir())
    dedup("tenant", "add", "acme")
    assert "exists already" in dedup("tenant", "add", "acme", fails=True)
    assert "no account named 'acne'" in dedup("tenant", "rotate", "acne", fails=True)


def test_the_vocab_commands_write_the_audit_log(dedup):
    Path("a").write_text(text(ids(1, 80)))
    first = dedup("vocab", "add", "a").split()[0]
    Path("saved").write_text(dedup("vocab", "export"))
    Path("a").write_text(text(ids(2, 80)))
    second = dedup("vocab", "add", "a", "--replace").split()[0]
    dedup("vocab", "remove", second)
    dedup("vocab", "import", "saved", "--dry-run")
    dedup("vocab", "import", "saved")
    dedup("vocab", "undo")
    dedup("vocab", "group", "add", "legal", "acme")
    dedup("vocab", "group", "remove", "legal", "acme")
    changes = [("publish", first), ("remove", first), ("publish", second), ("remove", second)]
    changes += [("publish", first), ("remove", first), ("join", "acme"), ("leave", "acme")]
    assert [row[1:3] for row in audit_log()] == changes
    assert all(actor.startswith("cli") for actor, *_ in audit_log())


def test_without_tenants_it_refuses_to_bind_beyond_loopback(dedup, monkeypatch):
    monkeypatch.setattr("service.http.server.bind", None)  # Even if the guard breaks, nothing is bound.
    assert "loopback only" in dedup("serve", "--host", "0.0.0.0", fails=True)
    assert not list(Path().iterdir())


def test_a_taken_port_is_named_before_the_model_loads(dedup):
    Path("s.toml").write_text("[tenants.acne]\nmax_queued = 1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        errors = dedup("serve", "--model", "./absent", "--port", port, "--config", "s.toml", fails=True)
    assert f"port {port}: Address already in use" in errors
    assert "a policy for 'acne', which is no tenant" in errors


def test_a_server_without_a_model_names_the_settings_that_it_ignores(dedup):
    errors = dedup("serve", "--tokenizer", "./absent", "--port", 0, "--speculation", 0.2, "--disk", "kv", fails=True)
    assert "it ignores disk, speculation" in errors
