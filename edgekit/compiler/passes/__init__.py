"""The rewrites that make a network do less, in their order."""

from dataclasses import replace
from functools import partial

from edgekit.compiler import fusion
from edgekit.compiler.calibration.lazy import joined
from edgekit.compiler.heads import Analysis
from edgekit.compiler.network import Network, Samples
from edgekit.compiler.options import ConvertOptions
from edgekit.compiler.passes import batch, classes, frame
from edgekit.compiler.passes.lazy_boxes import check_lazy, compute_boxes_lazily
from edgekit.compiler.passes.normalisation import fold_normalisation
from edgekit.compiler.passes.rewriting import Pass, Rewriter
from edgekit.compiler.passes.siblings import merge_siblings
from edgekit.compiler.passes.simplifier import simplify
from edgekit.compiler.passes.splits import remove_slicing_stem, remove_splits
from edgekit.compiler.passes.traps import PARSER_PASSES
from edgekit.compiler.passes.upsampling import convolve_before_upsampling
from edgekit.compiler.synthetic import generated_for
from edgekit.compiler.verify import Results, check_same
from edgekit.errors import ModelError, VerificationError
from edgekit.progress import Progress

FRAME, BATCH = "fit the input to the frame", "free the batch axis"

_STAGE = "Rewriting the graph"
FRAMES_CHECKED = 3


def fuse_layers(network: Network) -> Network:
    model, found = fusion.fuse(network.proto)
    return replace(network, model=model) if found else network


EXACT_PASSES: dict[str, Pass] = {
    **PARSER_PASSES,
    "remove the slicing stem": remove_slicing_stem,
    "remove Splits": remove_splits,
    "fold the normalisation": fold_normalisation,
}


def start(
    recognised: Analysis, resizable: bool, samples: Samples, settings: ConvertOptions, progress: Progress
) -> Rewriter:
    """The part of the rewriting that needs the source model, which the caller can then let go."""
    progress(_STAGE, 0, len(EXACT_PASSES))
    checked_on = joined(generated_for(recognised.network.spec), samples[:FRAMES_CHECKED])
    try:
        rewriter = Rewriter(checked_on, Results.of(recognised.network, checked_on), progress)
    except VerificationError as error:
        raise ModelError(
            f"The model fails before any change is made: {error}."
            " Check --mean and --std if you gave them, and that its training did not diverge."
        ) from None
    if resizable:
        _fit_frame(rewriter, samples, settings.frame, partial(frame.export_at_fitted_size, recognised))
    return rewriter


def rewrite(rewriter: Rewriter, resizable: bool, samples: Samples, settings: ConvertOptions) -> None:
    """Apply every rewrite that passes its check on generated frames and on the first few of the user's."""
    kept = None if settings.classes is None else classes.class_ids(rewriter.network.spec, settings.classes)

    def fold_and_fit() -> None:
        rewriter.apply("simplify", simplify)
        rewriter.apply("fuse nonstandard layers", fuse_layers)  # before resizing: a fused layer has no size baked in
        if not resizable:
            _fit_frame(rewriter, samples, settings.frame, frame.fit_frame)

    # Only a free batch axis gives a reason to go back, and the graph is not worth its memory otherwise.
    unfixed = None if rewriter.network.fixed_batch else (rewriter.results, list(rewriter.applied))
    rewriter.apply("fix the batch axis", batch.fix_batch)
    fold_and_fit()
    if not _set_batch(rewriter, settings.batch) and unfixed:
        # The source's own shape arithmetic does what the rewrite could not.
        rewriter.results, rewriter.applied = unfixed
        fold_and_fit()
        _set_batch(rewriter, settings.batch)
    del unfixed
    if kept and not rewriter.apply(
        "prune classes", partial(classes.keep_classes, ids=kept), partial(classes.check_kept, ids=kept)
    ):
        raise VerificationError(
            f"The classes cannot be pruned: {rewriter.dropped['prune classes']}."
            " Leave out --classes, and pass classes= to the Detector."
        )
    rewriter.apply_all(_STAGE, EXACT_PASSES)


def for_gpu(rewriter: Rewriter) -> Network:
    """The float network in its form with the fewest kernels."""
    branch = replace(rewriter)
    branch.apply("merge sibling Convs (GPU)", merge_siblings)
    return branch.network


def for_cpu(rewriter: Rewriter) -> Network:
    """The float network in its form with the least arithmetic."""
    branch = replace(rewriter)
    branch.apply("convolve before upsampling (CPU)", convolve_before_upsampling)
    branch.apply("compute boxes lazily (CPU)", compute_boxes_lazily, partial(check_lazy, samples=branch.samples))
    return branch.network


def _fit_frame(rewriter: Rewriter, samples: Samples, size: tuple[int, int] | None, resize: frame.Resize) -> None:
    if size:
        rewriter.apply(
            FRAME,
            lambda network: resize(network, size),
            lambda before, after: frame.check_fitted(before.network, after.network, samples, size),
        )


def _set_batch(rewriter: Rewriter, size: int) -> bool:
    def check(before: Results, after: Results) -> None:
        check_same(before, after)
        batch.check_independent(after.network, rewriter.samples)

    if size == rewriter.network.spec.batch == 1:
        return True
    freed = rewriter.apply(BATCH, partial(batch.free_batch, batch=size), check)
    if freed and size == 1:
        rewriter.apply("fix the batch axis", batch.fix_batch)
    return freed
