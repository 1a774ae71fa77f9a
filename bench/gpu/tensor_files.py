"""Writes safetensors files on machines without NumPy, which `safetensors.torch.save_file` needs."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import TensorSpec, serialize_file


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> Path:
    # A spec holds only an address, so these tensors must outlive the write.
    dense = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    specs = {
        name: TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=tensor.data_ptr(),
            data_len=tensor.nbytes,
        )
        for name, tensor in dense.items()
    }
    serialize_file(specs, path)
    return path
