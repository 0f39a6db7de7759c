"""Tells an op that a device lacks from one that is broken, and finds the op that raised."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from greenfit.devices.refusals import is_refusal as is_refusal
from greenfit.devices.vendor import describe
from greenproof.capture.call import Call
from greenproof.capture.dispatch import Watcher, proceed
from greenproof.limits.schema import plain_name

_NAMED = re.compile(r"aten::(\w+)(?:\.(\w+))?")


def names_an_op(error: BaseException) -> bool:
    return bool(_NAMED.search(str(error)))


def _schema(name: str, overload: str | None, called: Any) -> str | None:
    if called and not overload and called._schema.name == f"aten::{name}":
        return str(called._schema)
    with suppress(RuntimeError):
        return str(torch._C._get_schema(f"aten::{name}", overload or ""))
    return None


class Raised(Exception):
    """An op gave an error, or a suspect result that no limit can judge."""

    def __init__(self, op: str, message: str) -> None:
        super().__init__(message)
        self.op = op


class Missing(Raised):
    """The device has no kernel for an op, or none for a call like this one."""

    def __init__(self, error: BaseException, call: Call | None = None, op: str = "unnamed") -> None:
        """torch's message comes first: it names the kernel inside a call that is composite."""
        self.schema = str(call.op._schema) if call else None
        self.types = {call.main_type} if call and call.main_type else set[str]()
        op = call.name if call else op
        if named := _NAMED.search(str(error)):
            op, self.schema = plain_name(named[1]), _schema(named[1], named[2], call and call.op)
        # torch's own refusal goes on with a paragraph of advice.
        reason = describe(error).partition(" This could be because")[0]
        super().__init__(op, f"{call or op} is refused: {reason}")


def raised(error: BaseException, call: Call, culprit: str | None = None) -> Raised:
    """`culprit` is the op that failed, if that is not the call's own."""
    if is_refusal(error):
        return Missing(error, None, culprit) if culprit else Missing(error, call)
    return Raised(culprit or call.name, f"{call} raised {describe(error)}")


def worst(errors: list[Raised]) -> Raised:
    """The first that is no refusal. Failing that the first, with each type refused of its op."""
    first = min(errors, key=lambda error: isinstance(error, Missing))
    for each in errors:
        if isinstance(first, Missing) and isinstance(each, Missing) and each.op == first.op:
            first.types |= each.types
    return first


class _Witness(Watcher):
    def __init__(self, error: BaseException) -> None:
        super().__init__()
        self.error = error
        self.found: Raised | None = None

    def handle(self, call: Call) -> Any:
        try:
            return proceed(call)
        except Exception as error:
            if describe(error) == describe(self.error):
                self.found = raised(error, call)
            raise


def traced(error: BaseException, work: Callable[[], object]) -> Raised | None:
    """Repeats the work that gave this error, to see which op gives it again."""
    witness = _Witness(error)
    with suppress(Exception), witness:
        work()
    return witness.found
