"""Compiles the kernels for real cards without one, and prints the most shared memory that each card is asked for."""

import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from gpu.kernels import attention_programs as programs
from gpu.kernels import dense, dense_programs
from gpu.kernels.attention import SPLIT, constants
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
TYPES = {"POSITIONS": "*i64", "scale": "fp32", "epsilon": "fp32"} | dict.fromkeys(("TILES", "SPANS", "CELLS"), "*i32")


def shared_memory(program, capability, dtype, fixed):
    types = TYPES | dict.fromkeys(("Q", "K", "V", "X", "W", "OUT"), f"*{ELEMENTS[dtype]}")
    names = program.arg_names
    signature = {n: "constexpr" if n in fixed else types.get(n, "*fp32" if n.isupper() else "i32") for n in names}
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(names) if signature[name][0] == "*"}
    source = ASTSource(program, signature, {name: fixed[name] for name in names if name in fixed}, aligned)
    options = {name: fixed[name] for name in ("num_warps", "num_stages")}
    return triton.compile(source, GPUTarget("cuda", capability, 32), options).metadata.shared


def main():
    needed = {}
    for capability, dtype, heads, kv_heads, dim, rotated, window, soft_cap in SHAPES:
        pool = torch.empty(1, kv_heads, dim, dtype=dtype)
        layer = Layer(pool, pool, Rotary(torch.ones(rotated // 2), 1, pool.device), 1.0, window, soft_cap)
        fixed = constants(heads, layer) | {"SPLIT": SPLIT, "PADDED_HEADS": triton.next_power_of_2(heads)}
        launches = dict.fromkeys((programs.partial_sums, programs.combine, programs.attention_mass), fixed)
        launches[dense_programs.product] = dense.product_constants(torch.empty(1000, heads * dim, dtype=dtype))
        launches[dense_programs.rms_norm] = dense.norm_constants(heads * dim, is_gemma=bool(soft_cap))
        for program, values in launches.items():
            needed[capability] = max(needed.get(capability, 0), shared_memory(program, capability, dtype, values))
    print(json.dumps(needed))


if __name__ == "__main__":
    main()
