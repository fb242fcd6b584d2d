"""The bundle: the one thing that the compiler and the runtime share."""

from edgekit.bundle.cache import cache_folder
from edgekit.bundle.extras import Extras
from edgekit.bundle.head import Head, Level, Span
from edgekit.bundle.manifest import Graph, Manifest, Origin, Precision, Spec
from edgekit.bundle.reader import Bundle, sha256
from edgekit.bundle.recipe import Placement, Recipe
from edgekit.bundle.tasks import Map, Scaling, Task, TensorInput
from edgekit.bundle.versions import with_one_version
from edgekit.bundle.writer import publishing, write_bundle, write_file

__all__ = [
    "Bundle",
    "Extras",
    "Graph",
    "Head",
    "Level",
    "Manifest",
    "Map",
    "Origin",
    "Placement",
    "Precision",
    "Recipe",
    "Scaling",
    "Span",
    "Spec",
    "Task",
    "TensorInput",
    "cache_folder",
    "publishing",
    "sha256",
    "with_one_version",
    "write_bundle",
    "write_file",
]
