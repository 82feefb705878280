"""Pools the sightings of several sidecars, so that tenants count together whichever sidecar each one calls."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

import orjson

from dedup.identity import digest
from dedup.nominations.sightings import MAX_SIGHTINGS, Sighting
from dedup.nominations.sketch import Sketch
from service.sharing.connection import FORMAT_VERSION, RedisConnection, ServerUnavailableError

_PREFIX = f"dedup:sightings:{FORMAT_VERSION}:"
_TIMEOUT_SECONDS = 2
_BATCH = 256

# Each sighting has a key of its own, which expires with it. A sorted set lists those keys by a serial number, which
# is never below the server's clock in microseconds, so that readers' cursors stay valid if the server loses its data.
_SWAP = f"""#!lua flags=allow-oom
local log, cursor, erased = KEYS[1], ARGV[1], cjson.decode(ARGV[2])
local function remove(name)
    redis.call('UNLINK', name)
    redis.call('ZREM', log, name)
end
for _, name in ipairs(#erased > 0 and redis.call('ZRANGE', log, 0, -1) or {{}}) do
    for _, prefix in ipairs(erased) do
        if string.sub(name, 1, #prefix) == prefix then remove(name) end
    end
end

local time, last = redis.call('TIME'), redis.call('ZRANGE', log, -1, -1, 'WITHSCORES')[2]
local serial = math.max(time[1] * 1e6 + time[2], tonumber(last) or 0)
for at = 3, #ARGV, 3 do
    serial = serial + 1
    redis.call('SET', ARGV[at], ARGV[at + 1], 'PXAT', ARGV[at + 2])
    redis.call('ZADD', log, string.format('%.0f', serial), ARGV[at])
end
for _, name in ipairs(redis.call('ZRANGE', log, 0, -{MAX_SIGHTINGS + 1})) do remove(name) end
local oldest = redis.call('ZRANGE', log, 0, 0)[1]
if oldest and redis.call('EXISTS', oldest) == 0 then remove(oldest) end

local found = {{}}
local listed = redis.call('ZRANGE', log, '(' .. cursor, '+inf', 'BYSCORE', 'LIMIT', 0, {_BATCH}, 'WITHSCORES')
for at = 1, #listed, 2 do
    cursor, found[#found + 1] = listed[at + 1], redis.call('GET', listed[at]) or ''
end
return {{cursor, found}}
"""


class SharedSightings:
    """A `SightingExchange` in Valkey or Redis. What it can't pass on during an outage waits for the next call."""

    def __init__(self, url: str) -> None:
        self._connection = RedisConnection(url, _TIMEOUT_SECONDS)
        self._cursor = b"0"
        self._unsent: deque[Sighting] = deque(maxlen=_BATCH)
        self._erased: set[str] = set()

    def swap(self, own: Iterable[Sighting], erased: Iterable[str]) -> list[Sighting]:
        self._erased.update(erased := set(erased))
        self._unsent = deque([*(each for each in self._unsent if each.tenant not in erased), *own], _BATCH)
        found: list[bytes] = []
        with suppress(ServerUnavailableError):  # The mirror reports it.
            while len(batch := self._swap_once()) == _BATCH:
                found += batch
            found += batch
        return list(filter(None, map(_decoded, found)))

    def close(self) -> None:
        self._connection.close()

    def _swap_once(self) -> list[bytes]:
        offered = [part for sighting in self._unsent for part in _encoded(sighting)]
        arguments = [self._cursor, orjson.dumps(list(map(_prefix_of, self._erased))), *offered]
        self._cursor, found = self._connection.run(_SWAP, [_PREFIX + "log"], arguments)
        self._unsent.clear()
        self._erased.clear()
        return list(found)


def _prefix_of(tenant: str) -> str:
    return f"{_PREFIX}{digest(tenant=tenant)[:32]}:"


def _encoded(sighting: Sighting) -> tuple[str, bytes, int]:
    tenant, sketch, expires_at = sighting
    return _prefix_of(tenant) + sketch.id, orjson.dumps([tenant, sketch.encode(), expires_at]), int(1000 * expires_at)


def _decoded(value: bytes) -> Sighting | None:
    """None for one that has expired, or is malformed."""
    with suppress(ValueError):
        match orjson.loads(value):
            case [str(tenant), str(sketch), int() | float() as expires_at]:
                return Sighting(tenant, Sketch.decode(sketch), expires_at)
    return None
