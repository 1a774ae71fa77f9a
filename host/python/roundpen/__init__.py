"""Exports PyTorch models for the Roundpen trainer."""

from roundpen._errors import ExportError, ExportWarning
from roundpen._export import export

__all__ = ["ExportError", "ExportWarning", "export"]
