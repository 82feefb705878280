# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202
"""The Triton programs of cord attention. Triton reads annotations as its own types, so only constants have them.

Keys are summed in tiles of KEYS and splits of SPLIT, both at absolute positions. A tile that a row can't see leaves
its sums untouched. So a token's bits are the same in prefill and decoding, alone or in any batch.
Scores are in base 2 throughout.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
NOTHING = tl.constexpr(-1e30)  # The top score of no keys. Minus infinity would make NaN of a difference.


@triton.jit
def _tile_rows(tile, kv_head, POSITIONS, HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """Each row's index into [tokens * heads], its position, and whether it exists."""
    row = tl.arange(0, ROWS)
    token = tl.load(tile) + row // GROUP
    real = row // GROUP < tl.load(tile + 1)
    position = tl.load(POSITIONS + token, mask=real, other=0).to(tl.int32)
    return token.to(tl.int64) * HEADS + kv_head * GROUP + row % GROUP, position, real


@triton.jit
def _turned_queries(Q, COS, SIN, index, real, shift, DIM: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr):
    """Queries turned back by a span's shift, which scores the same as its keys turned forward."""
    d = tl.arange(0, WIDTH)
    rotary = d < 2 * HALF
    at = Q + index[:, None] * DIM
    query = tl.load(at + d[None, :], mask=real[:, None] & (d < DIM)[None, :], other=0.0).to(tl.float32)
    twin = tl.load(at + ((d + HALF) % (2 * HALF))[None, :], mask=real[:, None] & rotary[None, :], other=0.0)
    angle = tl.abs(shift) * HALF + d % HALF
    cos, sin = tl.load(COS + angle, mask=rotary, other=1.0), tl.load(SIN + angle, mask=rotary, other=0.0)
    sin = tl.where((d < HALF) == (shift >= 0), sin, -sin)
    return (query * cos[None, :] + twin.to(tl.float32) * sin[None, :]).to(Q.dtype.element_ty)


@triton.jit
def _gather(POOL, cell, live, kv_head, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr):
    d = tl.arange(0, WIDTH)
    at = POOL + (cell.to(tl.int64) * KV_HEADS + kv_head)[:, None] * DIM + d[None, :]
    if DIM == WIDTH:
        return tl.load(at, mask=live[:, None], other=0.0)
    else:  # noqa: RET505 - Triton compiles only the branch that a constant selects.
        return tl.load(at, mask=live[:, None] & (d < DIM)[None, :], other=0.0)


@triton.jit
def _scores(query, k, key, live, position, scale, WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr):
    score = tl.dot(query, tl.trans(k), input_precision="ieee")
    if SOFT_CAP > 0:
        score = (2 * tl.sigmoid(score * (2 * scale / SOFT_CAP)) - 1) * (SOFT_CAP * LOG2_E)
    else:
        score = score * (scale * LOG2_E)
    visible = live[None, :] & (key[None, :] <= position[:, None])
    if WINDOW > 0:
        visible = visible & (key[None, :] > position[:, None] - WINDOW)
    return tl.where(visible, score, -float("inf"))


# fmt: off
@triton.jit(do_not_specialize=["splits"])
def partial_sums(
    Q, K, V, COS, SIN, POSITIONS, TILES, SPANS, CELLS, PARTS, PART_LSE, scale, splits,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, SPLIT: tl.constexpr,
):
    # fmt: on
    """Grid (tiles, kv heads, splits): one tile's attention over one split of its keys."""
    tile, kv_head, split = TILES + tl.program_id(0) * 5, tl.program_id(1), tl.program_id(2)
    index, position, real = _tile_rows(tile, kv_head, POSITIONS, HEADS, HEADS // KV_HEADS, ROWS)
    split_start = split * SPLIT
    high = tl.minimum(split_start + SPLIT, tl.max(position) + 1)
    if split_start < high:
        low = split_start
        if WINDOW > 0:
            low = tl.maximum(low, tl.load(POSITIONS + tl.load(tile)).to(tl.int32) - WINDOW + 1)
        table = CELLS + tl.load(tile + 2)
        top = tl.full([ROWS], NOTHING, tl.float32)
        total = tl.zeros([ROWS], tl.float32)
        summed = tl.zeros([ROWS, WIDTH], tl.float32)
        for span in range(tl.load(tile + 3), tl.load(tile + 4)):
            start = tl.maximum(tl.load(SPANS + span * 3), low)
            stop = tl.minimum(tl.load(SPANS + span * 3 + 1), high)
            if start < stop:
                query = _turned_queries(Q, COS, SIN, index, real, tl.load(SPANS + span * 3 + 2), DIM, WIDTH, HALF)
                for first in range(start // KEYS * KEYS, stop, KEYS):
                    key = first + tl.arange(0, KEYS)
                    live = (key >= start) & (key < stop)
                    cell = tl.load(table + key, mask=live, other=0)
                    k = _gather(K, cell, live, kv_head, KV_HEADS, DIM, WIDTH)
                    score = _scores(query, k, key, live, position, scale, WINDOW, SOFT_CAP)
                    new_top = tl.maximum(top, tl.max(score, 1))
                    weight, fade = tl.exp2(score - new_top[:, None]), tl.exp2(top - new_top)
                    v = _gather(V, cell, live, kv_head, KV_HEADS, DIM, WIDTH)
                    summed = tl.dot(weight.to(v.dtype), v, summed * fade[:, None], input_precision="ieee")
                    total, top = total * fade + tl.sum(weight, 1), new_top
        total = tl.where(total == 0, 1.0, total)  # A window or a probe's holes can hide a whole split.
        part, seen = index * splits + split, real & (position >= split_start)
        tl.store(PARTS + part[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], summed / total[:, None], seen[:, None])
        tl.store(PART_LSE + part, top + tl.log2(total), mask=seen)


# fmt: off
@triton.jit(do_not_specialize=["splits"])
def combine(
    PARTS, PART_LSE, POSITIONS, OUT, LSE, splits,
    HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
):
    # fmt: on
    """Grid (tokens,): joins a token's splits, in order."""
    token, head, d = tl.program_id(0), tl.arange(0, PADDED_HEADS), tl.arange(0, WIDTH)
    real, index = head < HEADS, token.to(tl.int64) * HEADS + head
    top = tl.full([PADDED_HEADS], NOTHING, tl.float32)
    total = tl.zeros([PADDED_HEADS], tl.float32)
    summed = tl.zeros([PADDED_HEADS, WIDTH], tl.float32)
    for split in range(tl.load(POSITIONS + token).to(tl.int32) // SPLIT + 1):
        part = index * splits + split
        lse = tl.load(PART_LSE + part, mask=real, other=0.0)
        new_top = tl.maximum(top, lse)
        weight, fade = tl.exp2(lse - new_top), tl.exp2(top - new_top)
        values = tl.load(PARTS + part[:, None] * WIDTH + d[None, :], mask=real[:, None], other=0.0)
        summed, total, top = summed * fade[:, None] + values * weight[:, None], total * fade + weight, new_top
    result = (summed / total[:, None]).to(OUT.dtype.element_ty)
    tl.store(OUT + index[:, None] * DIM + d[None, :], result, mask=real[:, None] & (d < DIM)[None, :])
    tl.store(LSE + index, top + tl.log2(total), mask=real)


# fmt: off
@triton.jit(do_not_specialize=["first_tile", "end_tile", "length"])
def attention_mass(
    Q, K, COS, SIN, POSITIONS, TILES, SPANS, CELLS, LSE, MASS, scale, first_tile, end_tile, length,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, HALF: tl.constexpr,
    WINDOW: tl.constexpr, SOFT_CAP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):
    # fmt: on
    """Grid (tiles of keys, kv heads): the attention that one sequence's queries pay each key. No atomics."""
    first, kv_head = tl.program_id(0) * KEYS, tl.program_id(1)
    key = first + tl.arange(0, KEYS)
    mass = tl.zeros([KEYS], tl.float32)
    for number in range(first_tile, end_tile):
        tile = TILES + number * 5
        index, position, real = _tile_rows(tile, kv_head, POSITIONS, HEADS, HEADS // KV_HEADS, ROWS)
        lse = tl.load(LSE + index, mask=real, other=0.0)
        for span in range(tl.load(tile + 3), tl.load(tile + 4)):
            start, stop = tl.load(SPANS + span * 3), tl.load(SPANS + span * 3 + 1)
            if (start < first + KEYS) & (stop > first):
                query = _turned_queries(Q, COS, SIN, index, real, tl.load(SPANS + span * 3 + 2), DIM, WIDTH, HALF)
                live = (key >= start) & (key < stop)
                cell = tl.load(CELLS + tl.load(tile + 2) + key, mask=live, other=0)
                k = _gather(K, cell, live, kv_head, KV_HEADS, DIM, WIDTH)
                score = _scores(query, k, key, live, position, scale, WINDOW, SOFT_CAP)
                mass += tl.sum(tl.where(real[:, None], tl.exp2(score - lse[:, None]), 0.0), 0)
    tl.store(MASS + kv_head * length + key, mass, mask=key < length)
