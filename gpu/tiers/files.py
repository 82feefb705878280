"""One page as a safetensors file, whose metadata says whose it is and holds a checksum of all the rest."""

import json
from collections.abc import Callable
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors.torch import save_file

from dedup.identity import digest
from gpu.kvcache.pool import SPREAD
from gpu.kvcache.tree import Owner
from gpu.tiers.pages import Page

# A page has the earliest version that can hold it, so an exact one still serves a release that knows no other.
EXACT_VERSION, MOVABLE_VERSION = "1", "2"
CHUNK_DIGITS = 16  # Of the chunk's ID, with which a file's name starts.
_MAX_HEADER_BYTES = 2**16


class BadPageError(Exception):
    """Why a file can't be used."""


def file_name(page: Page) -> str:
    chunk = page.chunk[:CHUNK_DIGITS] if page.chunk else "private"
    return f"{chunk}-{digest(prefix=page.prefix, tokens=page.sort_key)[:32]}.safetensors"


def write_page(path: Path, fingerprint: str, page: Page, kv: torch.Tensor) -> None:
    about = _about(fingerprint, page)
    save_file({"kv": kv}, path, {**about, "checksum": _checksum(about, kv)})


def describe_page(path: Path, fingerprint: str) -> Page:
    """Of a published page, from its header alone."""
    with path.open("rb") as file:
        about = _read_metadata(file, fingerprint)
    try:
        tokens, start = np.array(about["tokens"].split(), dtype=np.int32), int(about["start"])
        owner, spread = Owner(about["scope"], "published"), None
        if about["version"] == MOVABLE_VERSION:
            owner = Owner(about["scope"], "movable", about["recipe"])
            spread = np.frombuffer(bytes.fromhex(about["spread"]), SPREAD)
        page = Page(owner, about["chunk"], start, about["prefix"], tokens, spread)
        if file_name(page) == path.name:
            return page
    except (KeyError, ValueError, OverflowError) as error:
        raise BadPageError("its header is damaged") from error
    raise BadPageError("its name is not that of its contents")


def read_page(path: Path, fingerprint: str, page: Page, new_buffer: Callable[[int], torch.Tensor]) -> torch.Tensor:
    """Read, where the library would map: a mapped file that is cut meanwhile kills the process."""
    kv = new_buffer(len(page.tokens))
    with path.open("rb") as file:
        checksum = _read_metadata(file, fingerprint).get("checksum")
        if file.readinto(raw_bytes(kv)) != kv.nbytes:
            raise BadPageError("it is cut short")
    if checksum != _checksum(_about(fingerprint, page), kv):
        raise BadPageError("its checksum is wrong")
    return kv


def raw_bytes(tensor: torch.Tensor) -> Any:
    """Of a contiguous tensor on the host, without a copy."""
    return tensor.view(-1).view(torch.uint8).numpy()


def _about(fingerprint: str, page: Page) -> dict[str, str]:
    about = {
        "version": EXACT_VERSION,
        "fingerprint": fingerprint,
        "scope": page.owner.scope,
        "chunk": page.chunk or "",
        "start": str(page.start),
        "prefix": page.prefix,
        "tokens": " ".join(map(str, page.tokens.tolist())),
    }
    if page.spread is None:
        return about
    return about | {"version": MOVABLE_VERSION, "recipe": page.owner.salt or "", "spread": page.spread.tobytes().hex()}


def _checksum(about: dict[str, str], kv: torch.Tensor) -> str:
    state = xxhash.xxh3_128(digest(**about).encode())
    state.update(raw_bytes(kv))
    return state.hexdigest()


def _read_metadata(file: BufferedReader, fingerprint: str) -> dict[str, str]:
    """Leaves the file at the first byte of its tensor."""
    try:
        about = json.loads(file.read(min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)))["__metadata__"]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise BadPageError("it has no header of ours") from error
    if not isinstance(about, dict) or not all(isinstance(value, str) for value in about.values()):
        raise BadPageError("its header is damaged")
    if (version := about.get("version", "none")) not in (EXACT_VERSION, MOVABLE_VERSION):
        raise BadPageError(f"it has format version {version[:8]!a}, and this release reads up to {MOVABLE_VERSION}")
    if about.get("fingerprint") != fingerprint:
        raise BadPageError("it is from another model or configuration")
    return about
