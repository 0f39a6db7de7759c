"""Says in words where the wrong elements of an output lie."""

from itertools import pairwise

from torch import Tensor

_DENSE = 0.5  # of a region: some of its elements are right by chance


def _span(indices: list[int], size: int, one: str, many: str) -> str:
    first, last, count = indices[0], indices[-1], len(indices)
    if last - first + 1 > count:
        steps = {b - a for a, b in pairwise(indices)}
        if count > 2 and len(steps) == 1:
            return f"one {one} in {steps.pop()} from {first}"
        return f"{many} {', '.join(map(str, indices))}" if count <= 4 else f"{count} {many}"
    if end := "first" if first == 0 else "last" if last == size - 1 else "":
        return f"the {end} {one}" if count == 1 else f"the {end} {count} {many}"
    return f"{one} {first}" if count == 1 else f"{many} {first} to {last}"


def describe(wrong: Tensor | None) -> str:
    """`wrong` marks the elements. Such as "the last column"."""
    if wrong is None or not (count := int(wrong.sum())):
        return "the form of the output"
    if count == wrong.numel():
        return "its one element" if count == 1 else "every element"
    spans, region = [], 1
    for axis, size in enumerate(wrong.shape):
        indices = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
        region *= len(indices)
        # Most of an axis, with gaps, is no pattern.
        noun = "element" if wrong.ndim == 1 else {1: "column", 2: "row"}.get(wrong.ndim - axis)
        if len(indices) < size and (
            2 * len(indices) <= size or indices[-1] - indices[0] < len(indices)
        ):
            along = "" if noun else f" of axis {axis}"
            one, many = (noun, f"{noun}s") if noun else ("index", "indices")
            spans.append(_span(indices, size, one, many) + along)
    tally = f"{count:,} of {wrong.numel():,} elements"
    if not spans:
        return f"{tally}, all over"
    return f"{'' if count >= _DENSE * region else 'some in '}{' and '.join(spans)} ({tally})"
