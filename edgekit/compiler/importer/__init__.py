"""Reading the model that the user brings."""

from edgekit.compiler.importer.inputs import ImageInput
from edgekit.compiler.importer.reading import SourceModel, read_source

__all__ = ["ImageInput", "SourceModel", "read_source"]
