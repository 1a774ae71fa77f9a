"""Finds why a model and its example batch do not go together, and says what to change."""

import re
import sysconfig
import traceback
from pathlib import Path

import torch

from roundpen._batch import Example
from roundpen._errors import ExportError
from roundpen._tracing import readable_sizes

_OWN_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parent)
_TYPE_FAULT = re.compile(r"dtype|scalar type|type \(|not implemented for '(?!Half)", re.IGNORECASE)


def explain(error: Exception, example: Example, training: bool) -> str:
    """The message for a trace that failed: the model's line, the fix, and PyTorch's own words."""
    text = readable_sizes(str(error).strip())
    cause = f"{type(error).__name__}: {text}".splitlines()[0]
    if "data-dependent" in text:
        advice = (
            "Python branches or loops on a tensor's values, which a trace cannot follow. Use "
            "torch.where, a mask or torch.cond."
        )
    elif "specializ" in text:
        cause = " ".join(re.findall(r"You marked .*?\(\d+\)\.", text)) or cause
        advice = (
            "The model fixes a size that must vary. Write x.shape[0] in place of len(x) or a "
            "number, and do not loop over rows. Dimension 0 must be the rows, so give one sample "
            "as x[None]. Name in `dynamic` only what may vary, for every tensor that shares it."
        )
    elif ".numpy()" in text:
        advice = (
            "A trace has no values to give to NumPy. Compute with tensors, or return the logits "
            "and name a [[metric]] in the run file."
        )
    else:
        advice = (
            "See that model(**example_batch) runs in Python, and for any number of rows. The batch "
            f"has {example.description}."
        )
    mode = "training" if training else "evaluation"
    lines = [f"cannot trace the model in {mode} mode. {advice}", *_source(error), cause]
    return "\n  ".join(lines)


def _source(error: Exception) -> list[str]:
    """The last line of the model's own code that ran, if the error arose inside it."""
    standard = Path(sysconfig.get_path("stdlib"))
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        folders = Path(frame.filename).parents
        is_foreign = any(own in folders for own in _OWN_FOLDERS) or standard in folders[:2]
        if frame.line and not is_foreign:
            return [f"{frame.filename}, line {frame.lineno}: {frame.line}"]
    return []


def check_types(program: torch.export.ExportedProgram, example: Example) -> None:
    """Fails where an operator refuses a type of the example, such as NumPy's float64.

    Tracing lets many such pairs of types pass, so the graph is run, which only unusual types pay for.
    """
    usual = {torch.int64, torch.bool, *(weight.dtype for weight in program.parameters())}
    if all(tensor.dtype in usual for tensor in example.tensors.values()):
        return
    try:
        graph = program.module()
        buffers = {name: buffer.clone() for name, buffer in graph.named_buffers()}
        rows = {name: tensor[:3].clone() for name, tensor in example.tensors.items()}
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.func.functional_call(graph, buffers, (rows,))
    except Exception as error:
        # Any other fault may come from the example's values, which do not matter.
        if _TYPE_FAULT.search(str(error)):
            raise ExportError(
                f"the model does not take the example's types: {example.description}. Give it those "
                "that forward needs, as with x.float() or y.long(); the data is then converted to "
                f"them.\n  {type(error).__name__}: {error}"
            ) from error
