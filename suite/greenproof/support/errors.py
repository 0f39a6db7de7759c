"""Failures that end a command with a message and an exit code, and no traceback."""

import enum
import re
from collections.abc import Collection, Sequence
from importlib.util import find_spec

MODEL_LIBRARIES = ("transformers", "peft", "diffusers")


class Exit(enum.IntEnum):
    CONFORMANT = 0
    NOT_CONFORMANT = 1
    USAGE = 2
    UNAVAILABLE = 3
    INCOMPLETE = 4


class CommandError(Exception):
    """The message names the cause and the remedy."""

    def __init__(self, message: str, code: int = Exit.USAGE) -> None:
        super().__init__(message)
        self.code = code


def worst_of(codes: Collection[int]) -> int:
    return Exit.NOT_CONFORMANT if Exit.NOT_CONFORMANT in codes else max(codes)


def failed_to_open(device: str, how: object) -> CommandError:
    return CommandError(
        f"{device} is unavailable: while opening it, {how}. `greenproof doctor` may say more.",
        Exit.UNAVAILABLE,
    )


def is_out_of_memory(error: str) -> bool:
    """As runtimes word it. The kernel ends a process that takes too much with SIGKILL."""
    signs = "memoryerror|out.of.(device.|host.)?memory|alloc_failed|t allocate memory|by killed"
    return bool(re.search(signs, error, re.IGNORECASE))


def require_libraries(user: str, extra: str, libraries: Sequence[str]) -> None:
    if absent := [name for name in libraries if not find_spec(name)]:
        raise CommandError(
            f"{user} needs {', '.join(absent)}. Install that with `pip install "
            f"{' '.join(absent)}`, or in a clone with `pip install '.[{extra}]'`."
        )


def require_model_libraries() -> None:
    require_libraries("the models suite", "models", MODEL_LIBRARIES)


def _require_dependency(name: str) -> None:
    """Without this, its absence would show as a worker that cannot open the device."""
    if not find_spec(name):
        raise CommandError(f"{name} is not installed. Install it with `pip install {name}`.")


def require_torch() -> None:
    try:
        import torch  # noqa: F401
    except (Exception, SystemExit) as error:
        raise CommandError(
            f"torch does not import ({type(error).__name__}: {error}). `greenproof doctor` helps.",
            Exit.UNAVAILABLE,
        ) from None
    _require_dependency("numpy")


def require_torch_and_pytest() -> None:
    require_torch()
    _require_dependency("pytest")
