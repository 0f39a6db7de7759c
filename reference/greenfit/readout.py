"""The one-off readout solve, with its arguments checked."""

from torch import Tensor

from greenfit import arguments, solvers
from greenfit.arguments import Array
from greenfit.backends import select_backend
from greenfit.devices import capabilities
from greenfit.errors import SolveError
from greenfit.solvers import SOLVERS, Readout


def solve(phi: Array, y: Array, *, l2: float = 1e-3, method: str = "auto") -> Tensor:
    """The float32 ridge readout, on the device of `phi` and without gradients.

    A vector `y` gives a vector. `method` is "lstsq", "device", "hybrid", "device64", or "auto" for
    the choice of that device's backend. The last three are within 1e-4, or raise `SolveError`.
    """
    arguments.require_choice("method", method, ("auto", *SOLVERS))
    arguments.require_non_negative("l2", l2)
    phi = arguments.as_matrix("phi", arguments.as_tensor("phi", phi, copy=False)).detach()
    y = arguments.as_tensor("y", y, copy=False)
    targets = arguments.as_targets("y", y, rows=len(phi), check=False).to(phi.device)
    if method == "auto":
        method = select_backend(phi.device).choices(phi.device).final_solver
    solvers.require_available(method, phi.device)
    readout = solvers.once(method, phi, targets, float(l2))
    if not readout.ok:  # only now: this takes as long as the solve, which any such value fails
        arguments.require_finite("phi", phi)
        arguments.require_finite("y", targets)
    weights = checked_weights(readout, l2, method)
    return weights[:, 0] if y.ndim == 1 else weights


def checked_weights(readout: Readout, l2: float, method: str = "device") -> Tensor:
    if readout.ok:
        return readout.weights
    failure = f"the readout solve failed at l2={l2:g}: the features are too close to singular"
    if method == "device64":
        raise SolveError(f"{failure} even for float64, or the weights too large. Raise l2.")
    has_it = capabilities(readout.weights.device).cholesky64
    raise SolveError(
        f"{failure}, or too large, for float32. Raise l2, or use greenfit.solve with "
        f'method="device64"{"" if has_it else " on the CPU"}, which reaches a condition of 1e13.'
    )
