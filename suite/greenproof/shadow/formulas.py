"""Users' formulas. A mistake in one is an error, since the op that it was for goes unjudged."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from greenfit.devices.vendor import describe
from greenproof import bounds
from greenproof.bounds import ball
from greenproof.bounds.ball import BrokenFormula, Function, NoLimit
from greenproof.support import files

_unchecked: list[str] = []  # the names of ops, which a program may define after their formulas


def formula(op: Any) -> Callable[[Function], Function]:
    """Registers the mathematics of an op, from which its limit is derived.

    `op` is such as `torch.ops.acme.bias_gelu` or "acme::bias_gelu". The function takes the op's
    arguments, computes its outputs with torch's ops, and gives None for any that is not to be
    judged. It may raise `NoLimit` to leave a call unjudged.
    """
    names = ball.qualified_names(op)

    def register(function: Function) -> Function:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except NoLimit:
                raise
            except Exception as error:
                raise BrokenFormula(f"its formula raised {describe(error)}") from error

        bounds.formula(op)(guarded)
        _unchecked.extend(names)
        return function

    return register


def unknown_ops() -> list[str]:
    """An error for each new formula that names no op. Each is given once, as a notebook goes on."""
    if not _unchecked:
        return []
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    known |= {schema.name for schema in torch._C._jit_get_all_schemas()}
    unknown = dict.fromkeys(name for name in _unchecked if name not in known)
    _unchecked.clear()
    return [
        f"{name}: a formula names this op, and there is none. Correct the name, or import the op"
        + (f"; the nearest is {meant}." if (meant := files.nearest(name, known)) else ".")
        for name in unknown
    ]
