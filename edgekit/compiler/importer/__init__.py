"""Reading the user's model, from an ONNX file or the Hugging Face Hub, into onnx-ir."""

from edgekit.compiler.importer.canonical import is_integer_operator
from edgekit.compiler.importer.onnx_file import BUNDLE_PRODUCER, load_model, weight_files
from edgekit.compiler.importer.source_model import ImageInput, ImportRules, SourceModel, locate, read_source

__all__ = [
    "BUNDLE_PRODUCER",
    "ImageInput",
    "ImportRules",
    "SourceModel",
    "is_integer_operator",
    "load_model",
    "locate",
    "read_source",
    "weight_files",
]
