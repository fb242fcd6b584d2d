"""From a PyTorch module to an ONNX file that is known to compute the same."""

import copy
import importlib
import inspect
import io
import json
import logging
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from pathlib import Path
from typing import Any, get_type_hints

import msgspec
import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from edgekit import graphs
from edgekit.backends.onnx_runtime import Session
from edgekit.bundle import Recipe, cache_folder, sha256, write_file
from edgekit.compare.comparison import compare_arrays
from edgekit.errors import EdgekitError, InputError, ModelError, VerificationError
from edgekit.layers import FAMILIES, tracing
from edgekit.layers.functions import add_functions
from edgekit.media.names import names_in

RecipeFields = Mapping[str, Any]

_OPSET = 18
_NOISY_LOGGERS = "torch.onnx", "torch.fx.experimental.symbolic_shapes"
_TRACED_BATCH = 2  # PyTorch takes an axis of 1 for a constant
_CHECKED_BATCHES = 1, 3
_TOLERANCE = 2e-3  # as a share of an output's standard deviation
_SHARE_OF_ROWS = 0.98  # after a TopK, this many must have a match
_MOST_ROWS = 4000  # more than TensorRT's top-k gives


def export(
    module: nn.Module,
    example: Tensor | Sequence[Tensor] | Mapping[str, Tensor],
    path: str | os.PathLike[str] | None = None,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    recipe: RecipeFields | Sequence[RecipeFields] | None = None,
    names: Sequence[str] | None = None,
) -> Path:
    """Write the module as FP32 ONNX of the example's size, with a free batch axis if the module allows one.

    Args:
        module: It is copied, and left as it is.
        example: The positional arguments of `forward`. A mapping's keys name them.
        path: The file to write. By default it goes into the cache.
        input_names: Names for the graph's inputs.
        output_names: Names for the graph's outputs.
        recipe: The fields of `Recipe` that the model was trained with, for all inputs or for each.
        names: The class names.

    Raises:
        InputError: An argument cannot be used, or the file cannot be written.
        ModelError: The module does not run or cannot be traced.
        VerificationError: The graph differs from the module on new inputs. Nothing is written.
    """
    if isinstance(example, Mapping):
        input_names, example = input_names or list(example), list(example.values())
    examples = list(example) if isinstance(example, Sequence) else [example]
    if not isinstance(module, nn.Module) or not all(isinstance(x, Tensor) and x.ndim and len(x) for x in examples):
        raise InputError("export takes a torch.nn.Module and example tensors whose first axis is the batch.")
    examples = [x.detach().cpu().to(torch.float32 if x.is_floating_point() else x.dtype) for x in examples]
    metadata = _metadata(recipe, names, len(examples))

    with _explaining(module, "cannot be copied to the CPU"):
        module = copy.deepcopy(module).cpu().float().eval()
    with _replacing_calls(module), torch.no_grad():
        with _explaining(module, "does not run on the example"):
            _check_order(module, input_names or ())
            module(*examples)
        model = _to_onnx(module, examples, input_names, output_names)
        model.metadata_props.update(metadata)
        content = graphs.serialize(model)
        top_k = (str(value.name) for node in model.graph if node.op_type == "TopK" for value in node.outputs)
        _check(module, Session(content), examples, graphs.downstream(model.graph, top_k))

    target = cache_folder() / "exports" / f"{sha256(content)[:16]}.onnx" if path is None else Path(path)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        write_file(target, content)
    except OSError as error:
        raise InputError(f"Cannot write to {target}: {error.strerror}. Choose another path.") from None
    return target


@contextmanager
def _replacing_calls(module: nn.Module) -> Iterator[None]:
    """Let each layer family replace the calls in other people's modules that ONNX cannot express."""
    with ExitStack() as stack:
        for family in FAMILIES:
            if replace_calls := getattr(importlib.import_module(family.torch_module), "replace_calls", None):
                stack.enter_context(replace_calls(module))
        yield


def _check_order(module: nn.Module, input_names: Sequence[str]) -> None:
    """Refuse an input that is named after a parameter at another position, since inputs are passed by position."""
    declared = inspect.signature(module.forward).parameters.values()
    parameters = [one.name for one in declared if one.kind is not one.VAR_POSITIONAL]
    if any(name in parameters and parameters.index(name) != at for at, name in enumerate(input_names)):
        raise InputError(
            f"The inputs are named {list(input_names)}, and {type(module).__name__}.forward takes {parameters}."
            " Give the examples in that order, with none skipped."
        )


def _metadata(
    recipe: RecipeFields | Sequence[RecipeFields] | None, names: Sequence[str] | None, inputs: int
) -> dict[str, str]:
    metadata = {}
    if names is not None:
        try:
            metadata["names"] = repr(dict(enumerate(names_in(list(names) if isinstance(names, tuple) else names))))
        except ValueError as error:
            raise InputError(f"The class names cannot be used: {error}. Pass a list of them.") from None
    if recipe is not None:
        recipes = [_check_recipe(fields) for fields in ([recipe] if isinstance(recipe, Mapping) else recipe)]
        if not isinstance(recipe, Mapping) and len(recipes) != inputs:
            raise InputError(f"There are {len(recipes)} recipes for {inputs} inputs. Give one for all, or one each.")
        metadata["edgekit.recipe"] = json.dumps(recipes[0] if isinstance(recipe, Mapping) else recipes)
    return metadata


def _check_recipe(fields: RecipeFields) -> dict[str, Any]:
    """Return a recipe's fields if they are valid. Converting would silently ignore invalid ones."""
    types = get_type_hints(Recipe)
    if unknown := sorted(set(fields) - set(types)):
        raise InputError(f"A recipe has no field {', '.join(unknown)}. Its fields are {', '.join(types)}.")
    try:
        return {name: msgspec.convert(np.asarray(value).tolist(), types[name]) for name, value in fields.items()}
    except msgspec.ValidationError as error:
        raise InputError(f"The recipe {dict(fields)} cannot be used: {error}. See `edgekit.bundle.Recipe`.") from None


def _trace(module: nn.Module, examples: list[Tensor]) -> torch.export.ExportedProgram:
    inputs, shapes = tuple(_at_batch(x, _TRACED_BATCH) for x in examples), torch.export.ShapesCollection()
    for x in inputs:
        shapes[x] = {0: torch.export.Dim.DYNAMIC}
    try:
        return torch.export.export(module, inputs, dynamic_shapes=shapes.dynamic_shapes(module, inputs), strict=False)
    except Exception:  # the module is written for the example's batch, or will fail again and say why
        return torch.export.export(module, tuple(examples), strict=False)


def _to_onnx(
    module: nn.Module, examples: list[Tensor], input_names: Sequence[str] | None, output_names: Sequence[str] | None
) -> ir.Model:
    with _explaining(module, "cannot be exported"), _quietly(), tracing.recording() as layers:
        traced = _trace(module, examples)
        program = torch.onnx.export(
            traced, input_names=input_names, output_names=output_names, opset_version=_OPSET, verbose=False
        )
    assert program is not None
    graph = program.model.graph
    program.rename_axes({str(x.shape[0]): "batch" for x in graph.inputs if x.shape and x.shape.is_dynamic(0)})
    for node in graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of the user's files
    add_functions(program.model, layers)
    return program.model


def _check(module: nn.Module, session: Session, examples: list[Tensor], ranked: set[str]) -> None:
    generator, seen = torch.Generator().manual_seed(0), False
    for batch in _CHECKED_BATCHES:
        inputs = [_noise_like(x if session.fixed_batch else _at_batch(x, batch), generator) for x in examples]
        actual = session.run({name: x.numpy() for name, x in zip(session.inputs, inputs, strict=True)})
        with _explaining(module, "does not run on a new input"):
            expected = [leaf for leaf in tree_leaves(module(*inputs)) if isinstance(leaf, Tensor)]
        for (name, ours), tensor in zip(actual.items(), expected, strict=False):
            theirs = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().numpy()
            if ours.shape != theirs.shape or not _agree(ours.astype(np.float64), theirs, name in ranked):
                raise VerificationError(
                    f"The exported {type(module).__name__} differs from PyTorch in its output {name!r} on a new batch"
                    f" of {len(inputs[0])}. Look for randomness, state kept between calls, or work outside PyTorch."
                )
            seen |= bool(np.isfinite(theirs).any())
    if not seen:
        raise VerificationError(
            f"{type(module).__name__} gives no finite value on new inputs, so its export cannot be checked."
            " Give an example whose values cover the range that the module expects."
        )


def _agree(ours: NDArray[Any], theirs: NDArray[Any], ranked: bool) -> bool:
    """Compare two outputs. After a TopK, rounding may reorder rows of nearly equal score, and change the last few."""
    finite = theirs[np.isfinite(theirs)]
    allowed = _TOLERANCE * finite.std() + 1e-5 * np.abs(finite).max() if finite.size else 0
    if not compare_arrays(theirs, ours, atol=allowed).failures:
        return True
    if not ranked or ours.ndim < 2 or ours.shape[1] > _MOST_ROWS:
        return False
    first, second = (torch.from_numpy(array.reshape(*array.shape[:2], -1)) for array in (ours, theirs))
    nearest = torch.cdist(first, second, p=float("inf")).amin(dim=2)
    return float((nearest <= allowed).double().mean()) >= _SHARE_OF_ROWS


def _at_batch(x: Tensor, batch: int) -> Tensor:
    return x[torch.arange(batch) % len(x)]


def _noise_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """Return noise over the example's range, or from 0 to 1 if it is blank. Integers, such as sizes, are kept."""
    if not x.is_floating_point():
        return x
    low, high = x.aminmax()
    noise = torch.rand(x.shape, generator=generator)
    return low + (high - low) * noise if high > low else noise


@contextmanager
def _explaining(module: nn.Module, failure: str) -> Iterator[None]:
    try:
        yield
    except EdgekitError:
        raise
    except Exception as error:  # the user's code and PyTorch's exporter may raise anything
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ModelError(
            f"{type(module).__name__} {failure}: {type(cause).__name__}: {reason} Check the example, and that"
            " forward uses only PyTorch operators and never branches on a tensor's values."
        ) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the exporter, which warns about its own internals and prints a whole graph before it fails."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    for logger in levels:
        logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
