"""The one-off readout solve, with its arguments checked."""

import torch
from torch import Tensor

from greenfit import arguments, solvers
from greenfit.arguments import Array
from greenfit.backends import select_backend
from greenfit.blocks import row_blocks
from greenfit.devices import capabilities
from greenfit.errors import SolveError
from greenfit.solvers import SOLVERS, Readout

_ROWS_COMPARED_AT_ONCE = 4096


def _is_exact(given: Tensor, single: Tensor) -> bool:
    """Whether float32 holds every number that was given."""
    if given.element_size() < 4 or given.dtype == torch.float32:
        return True
    blocks = (row_blocks(each, _ROWS_COMPARED_AT_ONCE) for each in (given, single))
    return all(
        (wide == narrow.to(wide.device).to(wide.dtype)).all()
        for wide, narrow in zip(*blocks, strict=True)
    )


def solve(phi: Array, y: Array, *, l2: float = 1e-3, method: str = "auto") -> Tensor:
    """The float32 ridge readout, on the device of `phi` and without gradients.

    A vector `y` gives a vector. `method` is "lstsq", "device", "hybrid", "device64", or "auto" for
    the choice of that device's backend. Each target's weights are within 1e-4 of the exact ones
    for the numbers as they were given, or `SolveError` is raised.
    """
    arguments.require_choice("method", method, ("auto", *SOLVERS))
    arguments.require_non_negative("l2", l2)
    features = arguments.as_tensor("phi", phi, copy=False, narrow=False)
    phi = arguments.as_matrix("phi", features).detach()
    y = arguments.as_tensor("y", y, copy=False, narrow=False)
    targets = arguments.as_targets("y", y, rows=len(phi), check=False).to(phi.device)
    if method == "auto":
        method = select_backend(phi.device).choices(phi.device).final_solver
    solvers.require_available(method, phi.device)
    given = features, y.reshape(targets.shape)
    is_exact = all(map(_is_exact, given, (phi, targets)))
    readout = solvers.once(method, phi, targets, float(l2), None if is_exact else given)
    if not readout.ok:  # only now: this takes as long as the solve, which any such value fails
        arguments.require_finite("phi", phi)
        arguments.require_finite("y", targets)
    weights = checked_weights(readout, l2, method)
    return weights[:, 0] if y.ndim == 1 else weights


def checked_weights(readout: Readout, l2: float, method: str = "device") -> Tensor:
    if readout.ok:
        return readout.weights
    failure = f"the readout solve failed at l2={l2:g}: the features are too close to singular"
    if method in ("lstsq", "device64"):
        raise SolveError(
            f"{failure} even for float64, or the numbers leave float32's range. "
            "Raise l2, or rescale the data."
        )
    has_it = capabilities(readout.weights.device).cholesky64
    raise SolveError(
        f"{failure}, or too large, for float32. Raise l2, or use greenfit.solve with "
        f'method="device64"{"" if has_it else " on the CPU"}, which reaches a condition of 1e13.'
    )
