"""The graphs for mixed precision, which a model needs only if it reads dtypes that autocast sets."""

from collections.abc import Callable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_leaves

from roundpen import _diagnosis, _graphs, _source
from roundpen._caveats import Caveats
from roundpen._stand_ins import Usage

Trace = tuple[ExportedProgram, Usage]

_PRECISIONS = {"bf16": (torch.bfloat16, "bf16-mixed"), "f16": (torch.float16, "16-mixed")}


def variants(
    plain: Trace, trace: Callable[[torch.dtype], Trace], caveats: Caveats
) -> dict[str, ExportedProgram]:
    """The graphs that differ from the plain one, by the suffix of their names in the archive."""
    program, usage = plain
    # What the branches of torch.cond read is hidden from `usage`.
    branches = any(
        node.target is torch.ops.higher_order.cond for node in _graphs.operations(program)
    )
    if not (usage.read or branches):
        return {}
    found, shared = {}, None
    for suffix, (dtype, precision) in _PRECISIONS.items():
        try:
            variant, usage = shared or trace(dtype)
            if _interface(variant) != _interface(program):
                raise ValueError("it has other inputs or outputs than in full precision")
        except Exception as error:  # noqa: BLE001 (the model's own code may raise anything)
            caveats.add(
                f'the model cannot be traced under autocast, so with precision = "{precision}" the '
                "dtypes that it reads are those of full precision",
                _source.raising(error),
                _diagnosis.first_line(error),
            )
            continue
        if not (usage.inspected or branches or _names(variant, dtype)):
            # Nothing in this graph is particular to its precision.
            shared = variant, usage
        if not _is_same(variant, program):
            found[suffix] = variant
    return found


def _interface(program: ExportedProgram) -> Any:
    """The tensors of the batch that the graph reads, and the names of its outputs."""
    batch = program.graph_signature.user_inputs
    used = {source.name for node in _graphs.operations(program) for source in node.all_input_nodes}
    return [name in used for name in batch], program.call_spec.out_spec


def _names(program: ExportedProgram, dtype: torch.dtype) -> bool:
    """Whether a dtype is written into the graph, other than on a region that turns autocast off."""
    for node in _graphs.operations(program):
        is_off = node.target is torch.ops.higher_order.wrap_with_autocast and not node.args[2]
        if not is_off and any(leaf is dtype for leaf in tree_leaves((node.args, node.kwargs))):
            return True
    return any(getattr(constant, "dtype", None) == dtype for constant in program.constants.values())


def _is_same(left: ExportedProgram, right: ExportedProgram) -> bool:
    def listing(program: ExportedProgram) -> list[str]:
        return [f"{n.target}{n.args}{n.kwargs}" for n in _graphs.operations(program)]

    def is_equal(a: Any, b: Any) -> bool:
        return a is b or (a.dtype == b.dtype and torch.equal(a, b))

    return (
        listing(left) == listing(right)
        and left.constants.keys() == right.constants.keys()
        and all(is_equal(value, right.constants[name]) for name, value in left.constants.items())
    )
