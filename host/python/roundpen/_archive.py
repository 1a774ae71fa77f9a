"""Writes graphs over one set of weights as a PT2 archive, the format of `torch.export.save`."""

import ctypes
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._export.serde import serialize
from torch.export.pt2_archive._package import PT2ArchiveWriter

from roundpen._call import PREFIX
from roundpen._errors import ExportError

_FORMAT = 1
_NAME_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name")


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `path` names, checked before the slow work of tracing."""
    file = Path(path).expanduser()
    if os.fspath(path).endswith(os.sep) or os.path.isdir(file):
        raise ExportError(f"{path} is a folder; name a file, such as {file / 'model.pt2'}")
    folder = next(parent for parent in file.absolute().parents if os.path.lexists(parent))
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise ExportError(f"cannot write {path}: {folder} is no writable folder; name another path")
    return file


def special_tokens(model: torch.nn.Module) -> dict[str, int]:
    """The ids that a `transformers` model pads and ends texts with, for the text source."""
    configs = (getattr(module, "config", None) for module in model.modules())
    config = next((found for found in configs if hasattr(found, "pad_token_id")), None)
    ids = {key: getattr(config, key, None) for key in ("pad_token_id", "eos_token_id")}
    ids = {key: v[0] if isinstance(v, list) and v else v for key, v in ids.items()}
    return {key: token for key, token in ids.items() if isinstance(token, int) and token >= 0}


def write(
    path: Path, programs: Mapping[str, torch.export.ExportedProgram], tokens: Mapping[str, int]
) -> None:
    """Writes the archive beside `path`, then gives it that name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
        partial = Path(folder, "model.pt2")
        with PT2ArchiveWriter(str(partial)) as archive:
            archive.write_string("extra/roundpen.json", json.dumps({"format": _FORMAT, **tokens}))
            store = _Store(archive)
            # One program may serve both 16-bit precisions.
            graphs = {program: json.dumps(_graph(program)) for program in set(programs.values())}
            for name, program in programs.items():
                archive.write_string(f"models/{name}.json", graphs[program])
                archive.write_bytes(f"data/sample_inputs/{name}.pt", b"")
                store.add("weights", "weight", name, program.state_dict)
                store.add("constants", "tensor", name, program.constants)
        partial.replace(path)


def check_tensors(program: torch.export.ExportedProgram) -> None:
    """Refuses weights and constants that an archive cannot hold."""
    for name, tensor in (program.state_dict | program.constants).items():
        _check_plain(name.removeprefix(PREFIX), tensor)


def _graph(program: torch.export.ExportedProgram) -> dict[str, Any]:
    """The program's JSON, with weights under the names that the user's model gives them."""
    # PyTorch would also pickle every weight, and 2.11 has no argument that turns this off.
    with mock.patch.object(serialize, "serialize_torch_artifact", return_value=b""):
        serialized = serialize.serialize(program)
    graph: dict[str, Any] = json.loads(serialized.exported_program, object_hook=_repeatable)
    signature = graph["graph_module"]["signature"]
    for union in signature["input_specs"] + signature["output_specs"]:
        for spec in union.values():
            for field in spec.keys() & _NAME_FIELDS:
                spec[field] = spec[field].removeprefix(PREFIX)
    return graph


def _repeatable(entries: dict[str, Any]) -> dict[str, Any]:
    """Drops a node's provenance: it holds addresses, and checkpoints record the file's hash."""
    entries.pop("from_node", None)
    return entries


class _Store:
    """Writes each tensor once, however many names and graphs share it."""

    def __init__(self, archive: PT2ArchiveWriter) -> None:
        self.archive = archive
        self.written: dict[tuple[Any, ...], str] = {}

    def add(self, folder: str, stem: str, graph: str, tensors: Mapping[str, Any]) -> None:
        config = {}
        for name, tensor in tensors.items():
            name = name.removeprefix(PREFIX)
            _check_plain(name, tensor)
            key = (folder, memory_key(tensor))
            if key not in self.written:
                self.written[key] = f"{stem}_{len(self.written)}"
                self.archive.write_bytes(f"data/{folder}/{self.written[key]}", _bytes(tensor))
            like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            meta = serialize._dataclass_to_dict(serialize.serialize_tensor_meta(like))
            meta.update(requires_grad=tensor.requires_grad, device={"type": "cpu", "index": None})
            config[name] = {
                "path_name": self.written[key],
                "is_param": isinstance(tensor, torch.nn.Parameter),
                "use_pickle": False,
                "tensor_meta": meta,
            }
        listing = json.dumps({"config": config})
        self.archive.write_string(f"data/{folder}/{graph}_{folder}_config.json", listing)


def memory_key(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for the tensors that an archive stores as one."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes(tensor: torch.Tensor) -> bytes:
    # Tensor.numpy needs NumPy, and ctypes.string_at stops at 2 GiB.
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return bytes((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))


def _check_plain(name: str, tensor: Any) -> None:
    plain = torch.is_tensor(tensor) and type(tensor.data) is torch.Tensor
    if not plain or tensor.layout != torch.strided or tensor.is_quantized:
        raise ExportError(
            f'"{name}" is not a plain dense tensor and would have to be pickled; '
            "convert sparse, quantized and subclassed tensors first"
        )
