"""Every op of the suite, by family. docs/architecture.md says how to add one."""

from greenproof.sweeps.ops.table import (
    algebra,
    indexing,
    layers,
    movement,
    pointwise,
    quantised,
    reductions,
)

FAMILIES = (
    *(movement.views, movement.copies, movement.factories, movement.draws),
    *(pointwise.arithmetic, pointwise.functions, pointwise.activations, pointwise.logic),
    *(pointwise.lists, reductions.reductions, reductions.sorting, indexing.indexing),
    *(algebra.products, quantised.quantised, algebra.linalg, layers.convolution, layers.pooling),
    *(layers.normalisation, layers.sequences, layers.losses),
)
ENTRIES = {entry.name: entry for family in FAMILIES for entry in family.entries}
SWEPT = frozenset(entry.base_name for entry in ENTRIES.values())
