"""The doctor's first step: the URL, the key, and whatever answers there."""

import asyncio
import socket
import sys

import pytest
from aiohttp import web

from tests.service.doctor.support import publish

UNEXAMINED = "failed" + " skipped" * 6
PLAN_ONLY = "ok n/a n/a n/a n/a ok n/a"
KEY = "dedup-0123456789abcdef0123456789abcdef"
OURS = {"info": {"title": "token-dedup", "version": "9"}, "paths": {}}


@pytest.fixture
def stranger(aiohttp_server):
    """The URL of a server that answers these paths with JSON, or as a function does. Its `keys` are those it got."""

    async def start(pages):
        async def answer(request):
            start.keys.append(request.headers.get("Authorization"))
            page = pages.get(request.path, lambda: web.Response(status=404))
            return page() if callable(page) else web.json_response(page)

        app = web.Application()
        app.router.add_get("/{path:.*}", answer)
        return f"http://127.0.0.1:{(await aiohttp_server(app)).port}"

    start.keys = []
    return start


async def test_a_plan_only_server_under_each_form_of_its_url(doctor, serve, db):
    publish(db)
    root = str((await serve()).make_url("")).rstrip("/")
    for ending in ("", "/", "/v1", "/v1/", "/v1/chat/completions", "/admin"):
        visit = await doctor(root + ending)
        assert (visit.code, visit.statuses) == (0, PLAN_ONLY)


async def test_only_the_admins_key_will_do(doctor, serve, add_tenant, db, tmp_path):
    publish(db)
    admin, tenant, client = add_tenant("admin"), add_tenant("acme"), await serve()
    for key, cause in (("", "needs a key"), (KEY, "does not know the key"), (tenant, "a tenant's")):
        visit = await doctor(client, key=key)
        assert (visit.code, visit.statuses, cause in visit.out) == (1, UNEXAMINED, True)
    (file := tmp_path / "key").write_text(f"{admin}\r\n")
    assert (await doctor(client, "--key-file", file, key=tenant)).statuses == PLAN_ONLY
    misplaced = await doctor(client, "--key-file", admin, key=admin)
    assert (misplaced.code, misplaced.errors) == (1, "error: can't read the key file: No such file or directory\n")
    assert "one word" in (await doctor(client, key=f"Bearer {admin}")).errors


async def test_nothing_listens(doctor):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        visit = await doctor(f"http://127.0.0.1:{unused.getsockname()[1]}")
    assert (visit.code, visit.statuses, "Connection refused" in visit.out) == (1, UNEXAMINED, True)
    assert "HTTP or HTTPS address" in (await doctor("127.0.0.1:8000")).errors


async def test_a_server_that_is_not_ready_says_why(doctor, serve, db):
    client = await serve()
    db.unlink()
    visit = await doctor(client)
    assert (visit.code, "the vocabulary can't be used now" in visit.out) == (1, True)


@pytest.mark.parametrize(
    ("pages", "cause"),
    [
        ({}, "not a token-dedup server"),
        ({"/openapi.json": {"info": {"title": "FastAPI"}, "paths": {}}}, "describes another API"),
        ({"/openapi.json": lambda: web.Response(text="<html>")}, "not a token-dedup server"),
        ({"/openapi.json": lambda: web.Response(status=302, headers={"Location": "/login"})}, "redirects to /login"),
    ],
)
async def test_another_server_is_named_as_such_and_gets_no_key(doctor, stranger, pages, cause):
    visit = await doctor(await stranger(pages), key=KEY)
    assert (visit.code, visit.statuses, cause in visit.out, stranger.keys) == (1, UNEXAMINED, True, [None])


async def test_an_earlier_release_is_told_apart(doctor, stranger):
    visit = await doctor(await stranger({"/openapi.json": OURS, "/ready": {}, "/admin/stats": {"model": "tiny"}}))
    assert (visit.code, "its own release" in visit.out) == (1, True)


async def test_a_servers_text_cannot_show_the_key_or_control_the_terminal(doctor, stranger):
    problem = {"kind": "of a later release", "subject": "\x1b[2J", "message": f"has {KEY}", "remedy": "a\nok\u202e"}
    stats = {"model": "tiny", "chunk_count": 1, "problems": [problem]}
    url = await stranger({"/openapi.json": OURS, "/ready": {}, "/admin/stats": stats})
    visit = await doctor(url, key=KEY, as_json=False)
    assert [line.strip() for line in visit.out.splitlines()[6:8]] == [r"\x1b[2J has [key]", r"To do: a ok\u202e"]
    assert visit.code == 3


async def test_it_does_not_import_torch(serve, db):
    publish(db)
    program = "import sys; from service.cli import main; sys.exit(main() or 'torch' in sys.modules)"
    url = str((await serve()).make_url(""))
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, "doctor", url)
    assert await process.wait() == 0
