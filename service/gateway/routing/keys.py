"""Reduces a request to the hashes that the router goes by. It needs no router's state, so any process can do it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from dedup.errors import DedupError
from dedup.hashing import BLOCK, prefix_keys
from dedup.identity import PUBLIC, scope_owner
from dedup.tokens import MIN_RUN, Tokens, as_tokens
from service.gateway.routing.rendezvous import RendezvousHash

ROOT_TOKENS = 256  # How many after the opening identify a conversation, if no first message is given.
# Checkpoints in blocks back from a prompt's end. There are several, as templates and agents rewrite the last message.
_END_CHECKPOINTS = (1, 3, 9, 33)


class Opening(NamedTuple):
    """The published start of a prompt: its first `length` tokens, which are those of a chunk in `scope`."""

    length: int
    scope: str = PUBLIC


class PromptKeys(NamedTuple):
    """A request as the router sees it, with none of its tokens."""

    tenant: str
    levels: Sequence[int]  # Of ever longer prefixes of its opening, and last of its tenant.
    root: int  # Of its conversation's start.
    prefixes: Sequence[int]  # Of each prefix that ends on a block after the opening, under its salt.
    checkpoints: Sequence[int]  # The few of those by which it is remembered: at powers of two, and near its end.

    @classmethod
    def of(
        cls,
        hashing: RendezvousHash,
        tenant: str,
        salt: str,
        tokens: Tokens | Sequence[int],
        opening: Opening | None = None,
        first_message: bytes | None = None,
    ) -> Self:
        """Hash a request, in time linear in `tokens`, which may be empty if they are unknown.

        `salt` only keeps conversations apart, as in a replica's cache. `first_message` is the user's first. It lets
        gateways agree on where each conversation of a busy tenant goes.
        """
        tokens = as_tokens(tokens)
        if opening and not 0 <= opening.length <= len(tokens):
            raise DedupError(f"an opening of {opening.length} tokens does not fit a prompt of {len(tokens)}")
        if not opening or opening.length < MIN_RUN or scope_owner(opening.scope):  # A tenant's own chunk is private.
            opening = Opening(0)
        levels = tuple(_levels(hashing, tenant, tokens, opening))
        start = first_message or tokens[opening.length : opening.length + ROOT_TOKENS].tobytes()
        root = hashing.key("root", start, levels[-1])
        first = max(opening.length, MIN_RUN - BLOCK) // BLOCK  # An opening is the same in many conversations.
        if (count := len(tokens) // BLOCK) <= first:
            return cls(tenant, levels, root, (), ())
        seed = hashing.key("salt", salt.encode(errors="surrogatepass"))
        prefixes = prefix_keys(tokens, seed)[BLOCK - 1 :: BLOCK][first:].tolist()
        blocks = {count - back for back in _END_CHECKPOINTS} | {2**n - 1 for n in range(count.bit_length())}
        return cls(tenant, levels, root, prefixes, [prefixes[block - first] for block in blocks if block >= first])


def _levels(hashing: RendezvousHash, tenant: str, tokens: Tokens, opening: Opening) -> Iterator[int]:
    """The prefixes double, so openings that start alike stay together until they are hot."""
    key = hashing.key("scope", opening.scope.encode())
    done, whole = 0, opening.length // BLOCK * BLOCK
    while done < whole:
        start, done = done, min(max(2 * done, MIN_RUN), whole)
        key = hashing.key("opening", tokens[start:done].tobytes(), key)
        yield key
    yield hashing.key("tenant", tenant.encode(), key)
