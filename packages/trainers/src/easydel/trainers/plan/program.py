"""What a program does, read from its text: the kernels in it, and its matrix products.

Kernels leave notes in the names of their instructions: `kernel.OPERATION.NAME`, `flops=` on a call that XLA can't see
into, `trips=` on a loop whose length depends on the data, and `share=` where only a part of the rows is worked on.
"""

import functools
import math
import re
from collections import defaultdict
from typing import NamedTuple

_OPERATIONS = "attention|gated_delta_rule|grouped_matmul|loss|mamba2_scan|paged_attention|rms_norm"
_KERNEL = re.compile(rf"\bkernel\.({_OPERATIONS})\.(\w+)")
_HEADER = re.compile(r"(ENTRY )?%?([\w.\-]+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z\-]+)\((.*)")


class _Instruction(NamedTuple):
    shape: str
    opcode: str
    rest: str


def kernels_in(text: str) -> dict[str, list[str]]:
    """The kernels of each operation, in a lowered program with its locations or in a compiled one."""
    found = defaultdict(list)
    for operation, name in sorted(set(_KERNEL.findall(text))):
        found[operation].append(name)
    return dict(found)


def product_flops(text: str) -> int:
    """Of one run on one device of a program that was compiled for a GPU. Of two branches, the dearer counts."""
    computations: dict[str, dict[str, _Instruction]] = {}
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations["ENTRY" if header[1] else header[2]] = {}
        elif instruction := _INSTRUCTION.match(line):
            current[instruction[1]] = _Instruction(*instruction.groups()[1:])

    @functools.cache
    def total(name: str) -> float:
        return sum(cost(instruction, computations[name]) for instruction in computations[name].values())

    def cost(instruction: _Instruction, siblings: dict[str, _Instruction]) -> float:
        shape, opcode, rest = instruction
        if opcode == "dot" or (opcode == "custom-call" and 'target="__cublas' in rest):
            left = _sizes(siblings[_find(r"%([\w.\-]+)", rest)].shape)
            inner = re.findall(r"\d+", _find(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)', rest))
            return 2 * math.prod(_sizes(shape)) * math.prod(left[int(axis)] for axis in inner)
        if opcode == "custom-call" and re.search(r'target="[^"]*(triton|cudnn)', rest):
            # cuDNN's backward pass has five products where its forward pass has two.
            return _noted("flops", rest, 0) * (2.5 if re.search(r'target="[^"]*Backward', rest) else 1)
        if opcode == "while":
            known = _find(r'known_trip_count":\{"n":"(\d+)"', rest)
            return (int(known) if known else _noted("trips", rest, 1)) * total(_find(r"body=%?([\w.\-]+)", rest))
        callees = _find(r"(?:calls|to_apply|branch_computations)=\{?((?:%[\w.\-]+(?:, )?)+)", rest)
        return 0 if "done" in opcode else max(map(total, re.findall(r"%([\w.\-]+)", callees)), default=0)

    return round(total("ENTRY"))


def _find(pattern: str, text: str) -> str:
    return found[1] if (found := re.search(pattern, text)) else ""


def _sizes(shape: str) -> list[int]:
    """Of the first array in a shape's text."""
    return [int(size) for size in re.findall(r"\d+", _find(r"\[([\d,]*)\]", shape))]


def _noted(key: str, instruction: str, default: float) -> float:
    name = _find(r'op_name="([^"]*)"', instruction)
    if not (notes := re.findall(rf"\b{key}=([\d.]+)", name)):
        return default
    return float(notes[-1]) * float(_find(r"\bshare=([\d.]+)", name) or 1)
