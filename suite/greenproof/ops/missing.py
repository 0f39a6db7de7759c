"""Tells an op that a device lacks from one that is broken."""

import re

from greenfit.devices.vendor import describe

# Some runtimes refuse with a RuntimeError or a TypeError.
_REFUSAL = re.compile(
    r"not[ _](currently |yet )?(implemented|supported)|unsupported"
    r"|(does not|doesn't|only) support",
    re.IGNORECASE,
)


class Missing(Exception):
    """The device has no kernel for an op, or none for a call like this one."""

    def __init__(self, op: str | None, error: BaseException, call: str = "") -> None:
        named = re.search(r"aten::(\w+)", str(error))
        self.op = named[1].removesuffix("_") if named else op or "unnamed"
        super().__init__(f"{call or self.op} is refused: {describe(error)}")


def is_refusal(error: BaseException) -> bool:
    is_plain = type(error) in (RuntimeError, TypeError)
    return isinstance(error, NotImplementedError) or bool(is_plain and _REFUSAL.search(str(error)))
