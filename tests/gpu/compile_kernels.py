"""Compiles the kernels for real cards without one, and prints the most shared memory that each card is asked for."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu.kernels import attention_programs as programs
from gpu.kernels import dense, dense_programs, rotary, rotary_programs
from gpu.kernels.attention import SPLIT, constants
from gpu.kernels.tiling import PLAIN, TILINGS
from gpu.model.attention import Layer
from gpu.model.rotary import Rotary

# (compute capability, dtype, heads, kv heads, head size, rotary size, window, soft cap)
SHAPES = [
    (90, torch.bfloat16, 32, 8, 128, 128, None, None),
    (86, torch.bfloat16, 32, 8, 128, 128, None, None),
    (86, torch.bfloat16, 8, 4, 256, 256, 4096, 50.0),
    (86, torch.float16, 9, 3, 96, 72, 2047, None),
    (86, torch.float32, 4, 2, 16, 16, None, None),
]
ELEMENTS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}
TYPES = {
    **dict.fromkeys(("scale", "epsilon"), "fp32"),
    **dict.fromkeys(("POSITIONS", "WRITE_CELLS", "WRITE_SHIFTS"), "*i64"),
    **dict.fromkeys(("TILES", "SPANS", "CELLS", "SIZES", "PROBES"), "*i32"),
}
OF_THE_MODEL = ("Q", "K", "V", "X", "W", "SECOND", "THIRD", "ADDED", "OUT", "NEW_K", "NEW_V", "MODEL_COS", "MODEL_SIN")


def shared_memory(program, capability, dtype, fixed):
    types = TYPES | dict.fromkeys(OF_THE_MODEL, f"*{ELEMENTS[dtype]}")
    names = program.arg_names
    signature = {n: "constexpr" if n in fixed else types.get(n, "*fp32" if n.isupper() else "i32") for n in names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if signature[name][0] == "*"}
    source = ASTSource(program, signature, {name: fixed[name] for name in names if name in fixed}, aligned)
    options = {name: fixed[name] for name in ("num_warps", "num_stages", "enable_fp_fusion") if name in fixed}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared


def main():
    needed = {}
    for capability, dtype, heads, kv_heads, dim, rotated, window, soft_cap in SHAPES:
        pool = torch.empty(1, kv_heads, dim, dtype=dtype)
        layer = Layer(pool, pool, Rotary(torch.ones(rotated // 2), 1, pool.device), 1.0, window, soft_cap)
        fixed = constants(heads, layer) | {"SPLIT": SPLIT, "PADDED_HEADS": triton.next_power_of_2(heads)}
        launches = dict.fromkeys((programs.partial_sums, programs.combine, programs.attention_mass), fixed)
        launches[dense_programs.product] = dense.Kind(heads * dim, 1000, dtype).constants(PLAIN)
        launches[rotary_programs.rotate] = rotary.constants(heads, dim)
        launches[rotary_programs.store] = rotary.constants(kv_heads, dim) | {"HALF": rotated // 2}
        launches[dense_programs.rms_norm] = dense.norm_constants(heads * dim, is_gemma=bool(soft_cap))
        for program, values in launches.items():
            needed[capability] = max(needed.get(capability, 0), shared_memory(program, capability, dtype, values))
    forms = [{"others": 1024}, {"gated": True}, {"adds": True}]
    for tiling, form in zip(TILINGS, forms * 2, strict=True):
        fixed = dense.Kind(4096, 4096, torch.bfloat16, **form).constants(tiling)
        needed[90] = max(needed[90], shared_memory(dense_programs.product, 90, torch.bfloat16, fixed))
    print(json.dumps(needed))


if __name__ == "__main__":
    main()
