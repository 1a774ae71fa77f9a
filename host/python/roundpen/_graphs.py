"""Looks into FX graphs: the one that is being traced, and finished ones."""

from collections.abc import Iterator

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental import proxy_tensor


def node_of(tensor: torch.Tensor) -> Node | None:
    """The node that stands for a tensor in the graph that is being traced."""
    mode = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def sources(node: Node | None, through_sizes: bool = False) -> set[Node | None]:
    """A node and all whose values go into it; with `through_sizes`, also those whose sizes do."""
    found: set[Node | None] = set()
    waiting = [node] if node else []
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.all_input_nodes if through_sizes else _operands(node)
    return found


def _operands(node: Node) -> list[Node]:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    if name.startswith(("sym_", "new_")) or name.endswith("_like"):
        return []
    return node.all_input_nodes[: 1 if name.endswith("_as") else None]


def untraced_alias(tensor: torch.Tensor) -> torch.Tensor:
    """Another Python object for the same node.

    An operator that has nothing to do returns its input, and the tracer then takes every later use
    of the input for a use of the result. With an alias as the input, the two stay apart.
    """
    if node_of(tensor) is None:
        return tensor
    tracer = proxy_tensor.get_proxy_mode().tracer
    with (
        torch._C.DisableTorchFunction(),
        proxy_tensor.disable_proxy_modes_tracing(),
        torch.enable_grad(),
    ):
        alias = torch.ops.aten.alias.default(tensor)
    proxy_tensor.set_proxy_slot(alias, tracer, proxy_tensor.get_proxy_slot(tensor, tracer))
    return alias


def modules(program: torch.export.ExportedProgram) -> list[GraphModule]:
    """The program's graph, and those of its regions and branches."""
    return [module for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def operations(program: torch.export.ExportedProgram) -> Iterator[Node]:
    """The nodes that run. Assertions of traced types are left out, as the trainer skips them."""
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for module in modules(program):
        for node in module.graph.nodes:
            if node.op == "call_function" and node.target is not assertion:
                yield node
