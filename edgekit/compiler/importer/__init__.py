"""Reading the user's model, from an ONNX file or the Hugging Face Hub, into onnx-ir."""

from edgekit.compiler.importer.onnx_file import weight_files
from edgekit.compiler.importer.source_model import ImportRules, SourceModel, locate, read_source

__all__ = ["ImportRules", "SourceModel", "locate", "read_source", "weight_files"]
