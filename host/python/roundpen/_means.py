"""Finds what a loss is the mean over, where that is not the samples.

Ranks and accumulated batches are weighted by the output `weight`, and by their samples if there is
none. For cross-entropy with class weights or ignored labels, and for a masked mean, the samples are
the wrong weight, so the right one is added.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn import functional as F

from roundpen import _graphs, _source
from roundpen._batch import IGNORED_LABEL
from roundpen._caveats import Caveats

aten = torch.ops.aten

_SUMS = (aten.sum.default, aten.count_nonzero.default)
_KEEP_VALUE = (aten.to, aten.type_as, aten.detach, aten.data, aten.clone, aten.alias)
# A weighted mean of these is the same function of the weighted mean, if the other operand is fixed.
_LINEAR = (aten.neg, aten.add, aten.sub, aten.rsub, aten.mul, aten.div)
_IN_PLACE_LINEAR = (aten.add_, aten.sub_, aten.mul_, aten.div_)
_AVOID_ZERO = (aten.clamp, aten.clamp_min, aten.clip)


@dataclasses.dataclass
class _Mean:
    over: str
    divisor: Callable[[], Tensor]
    key: Hashable
    """Equal for means with the same divisor."""
    line: _source.Line | None = None
    is_evident: bool = True
    """False where only the data can show that it is not a mean over the samples."""
    suits_metrics: bool = False
    """Whether the model's other scalars can be taken for means over the same."""


class Means:
    """The means of one trace."""

    def __init__(self, batch: Mapping[str, Tensor], example_ignores_labels: bool) -> None:
        self.batch = {_graphs.node_of(tensor) for tensor in batch.values()}
        self.samples = next(iter(batch.values())).shape[0]
        self.example_ignores_labels = example_ignores_labels
        self.scalars: dict[Node, Tensor] = {}
        self.means: dict[Node, _Mean] = {}

    def note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Takes each call that the model makes."""
        node = _graphs.node_of(result) if torch.is_tensor(result) and result.dim() == 0 else None
        if node is None or node in self.scalars:
            return
        self.scalars[node] = result
        is_mean = kwargs.get("reduction") == "mean" or func in (torch.mean, Tensor.mean)
        if is_mean and func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point():
            mean = self._over_labels(args[1], kwargs.get("weight"), kwargs.get("ignore_index"))
        elif is_mean and args and torch.is_tensor(args[0]) and free_unbacked_symbols(args[0].shape):
            count = args[0].numel()
            mean = _Mean("the selected elements", lambda: torch.scalar_tensor(count), str(count))
        else:
            mean = self._quotient(node)
        if mean is not None:
            mean.line = _source.running()
            self.means[node] = mean

    def _over_labels(self, labels: Tensor, classes: Tensor | None, ignored: Any) -> _Mean | None:
        key = (_graphs.node_of(labels), id(classes), str(ignored))
        if classes is not None:

            def total() -> Tensor:
                counts = labels != ignored
                return (classes[labels.long() * counts] * counts).sum()

            return _Mean("the class weights of its labels", total, key)
        # Question answering in transformers ignores positions past the end, which real data lacks.
        line = _source.running()
        is_stock = line is not None and "/transformers/models/" in line.file
        is_evident = (
            not (is_stock or statically_known_true(ignored == IGNORED_LABEL))
            or self.example_ignores_labels
            or bool(free_unbacked_symbols(labels.shape))
        )
        # A weight slows each step a little, so plain classifiers get none. A run warns if
        # their data has ignored labels after all.
        if not is_evident and statically_known_true(labels.numel() == self.samples):
            return None
        over = "the labels that are not ignored"
        return _Mean(
            over, lambda: (labels != ignored).sum(), key, is_evident=is_evident, suits_metrics=True
        )

    def _quotient(self, node: Node) -> _Mean | None:
        """A mean that is written out, as in `(losses * mask).sum() / mask.sum()`."""
        if node.target is not aten.div.Tensor or not isinstance(node.args[1], Node):
            return None
        total, divisor = self._core(node.args[0]), self._core(node.args[1], _AVOID_ZERO)
        count = self.scalars.get(divisor)
        if total.target not in _SUMS or divisor.target not in _SUMS or count is None:
            return None
        if count.requires_grad or not _graphs.sources(divisor) & self.batch:
            return None
        return _Mean("a sum that varies with the batch", lambda: count, divisor.args[0])

    def _core(self, node: Node, also: tuple[Any, ...] = ()) -> Node:
        """The node without the casts, constant factors and constant terms around it."""
        while node not in self.means:
            operator = getattr(node.target, "overloadpacket", None)
            if operator in _KEEP_VALUE:
                node = node.args[0]
            elif operator in (*_LINEAR, *_IN_PLACE_LINEAR, *also):
                varying = [earlier for earlier in node.all_input_nodes if self._varies(earlier)]
                divides = operator in (aten.div, aten.div_) and node.args[1] in varying
                if len(varying) != 1 or divides:
                    break
                node = varying[0]
            else:
                break
        return node

    def _varies(self, node: Node | None) -> bool:
        return bool(_graphs.sources(node, through_sizes=True) & self.batch)

    def weight(self, outputs: Mapping[str, Tensor], caveats: Caveats | None) -> Tensor | None:
        """The output `weight` that the loss needs. If no single one serves, `caveats` is told."""
        if not self.means:
            return None
        scalars = {name: _graphs.node_of(t) for name, t in outputs.items() if t.dim() == 0}
        nodes = {name: node for name, node in scalars.items() if node and self._varies(node)}
        means = {name: self.means.get(self._core(node)) for name, node in nodes.items()}
        losses = ["loss"] if "loss" in nodes else [n for n in nodes if outputs[n].requires_grad]
        first = means[losses[0]] if losses else None
        if first is not None:
            concerned = losses if first.suits_metrics else means
            if all((mean := means[name]) and mean.key == first.key for name in concerned):
                return first.divisor().detach()
        parts = {part for name in losses for part in _graphs.sources(nodes[name])}
        for node, mean in self.means.items():
            if caveats and mean.is_evident and node in parts and self.scalars[node].requires_grad:
                caveats.add_plain(_no_single_weight(mean, is_whole_loss=mean is first), mean.line)
                break
        return None


def _no_single_weight(mean: _Mean, is_whole_loss: bool) -> str:
    if is_whole_loss:
        what = f"the loss is a mean over {mean.over}, and the other scalars may not be"
        fix = 'Return its divisor as the output "weight", and leave scores to a [[metric]].'
    else:
        what = f"a term of the loss is a mean over {mean.over}"
        fix = 'Divide all terms by the same number, and return that as the output "weight".'
    return (
        f"{what}. Ranks and accumulated batches are weighted by their samples, so the updates will "
        f"differ from those of whole batches. {fix}"
    )
