"""Users' formulas. A mistake in one is an error, since the op that it was for goes unjudged."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch

from greenfit.devices.vendor import describe
from greenproof.capture.dispatch import is_composite
from greenproof.limits import registry, stepwise
from greenproof.limits.registry import BrokenFormula, Decorated, NoLimit, Trait
from greenproof.records.shadows import NO_SUCH_OP
from greenproof.support import files, signals

_BACKENDS = (
    *("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"),
    *("CPU", "CUDA", "HPU", "Lazy", "MPS", "PrivateUse1", "XLA", "XPU"),
)
# Whether each op existed as its formula came. It may come later, and torch removes it at exit.
_unchecked: dict[str, bool] = {}


def _qualified_names(op: Any) -> list[str]:
    if isinstance(op, str):
        return [name if "::" in name else f"aten::{name}" for name in op.split()]
    return [getattr(op, "_qualname", None) or getattr(op, "overloadpacket", op)._qualified_op_name]


def formula(op: Any) -> Callable[[Decorated], Decorated]:
    """Registers the mathematics of an op, from which its limit is derived.

    `op` is such as `torch.ops.acme.bias_gelu` or "acme::bias_gelu". The function takes the op's
    arguments, computes its outputs with torch's ops, and gives None for any that is not to be
    judged. It may raise `NoLimit` to leave a call unjudged.
    """
    names = _qualified_names(op)

    def register(function: Decorated) -> Decorated:
        @wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except NoLimit:
                raise
            except Exception as error:
                signals.pass_on(error)
                raise BrokenFormula(f"its formula raised {describe(error)}") from error

        registry.define(" ".join(names), Trait.USERS_OWN, rule=stepwise.rule(guarded))
        _unchecked.update((n, bool(torch._C._jit_get_schemas_for_operator(n))) for n in names)
        return function

    return register


def _is_never_seen(name: str, device_type: str) -> bool:
    """Whether the op is a view, or is taken apart before a dispatch mode gets it."""
    namespace, _, short = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), short)

    def is_hidden(op: Any) -> bool:
        has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
        if not torch._C._dispatch_has_kernel(op.name()):
            return True
        return op.is_view or is_composite(op, device_type) or not any(map(has_kernel, _BACKENDS))

    overloads = (getattr(packet, each) for each in packet.overloads())
    return namespace != "aten" and any(map(is_hidden, overloads))


def unusable(device_type: str) -> Iterator[str]:
    """An error for each new formula that cannot apply. Each comes once, as a notebook goes on."""
    names = dict(_unchecked)
    _unchecked.clear()
    known = {schema.name for schema in torch._C._jit_get_all_schemas()} if names else set()
    for name, has_existed in names.items():
        if name not in known and not has_existed:
            nearest = f"; the nearest is {meant}" if (meant := files.nearest(name, known)) else ""
            remedy = f"Correct the name, or import the op{nearest}."
            yield f"{name}: {NO_SUCH_OP}. {remedy}"
        elif name in known and _is_never_seen(name, device_type):
            yield (
                f"{name}: its formula cannot apply, as the op is a view or is taken apart first. "
                "Register its kernel for the device, or under CompositeExplicitAutograd."
            )
