"""What greenfit needs to know about one kind of device."""

import importlib
import importlib.util
import inspect
import os
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from greenfit.devices.graphs import Graph
from greenfit.errors import DeviceUnavailableError


class Quirk(NamedTuple):
    """A known oddity of a device, which each result records."""

    name: str
    reason: str


NO_AUTOCAST = "no-autocast"

_FALLBACK_WARNING = re.compile(r"fall(ing|s)?[ _-]?back", re.IGNORECASE)


class Vendor:
    """The defaults suit a device with a `torch.<type>` module, however little that offers."""

    name: str  # in selection orders
    device_type: str  # in torch.device
    label: str
    package: str | None = None  # what must be imported before torch knows the device
    oldest_torch = "2.5"
    install_hint = "Install the vendor's driver and its torch build"
    visibility_variables: tuple[str, ...] = ()
    numerics_variables: tuple[str, ...] = ()
    backend_class: type[Any] | None = None  # a `BaseBackend`; None: chosen by the device's type
    guaranteed: tuple[str, ...] = ()  # features that its stack always has: a refusal is a fault
    compiler: str | None = None  # its backend for torch.compile
    emulated = False  # True for a stand-in, whose results say nothing about hardware
    on_host = False  # True for a real runtime that computes on the CPU

    @property
    def module(self) -> Any:
        return getattr(torch, self.device_type, None)

    def optional(self, function: str, *args: object) -> Any:
        """The result of a function of the device module, or None if it is not offered."""
        try:
            return getattr(self.module, function)(*args)
        except (AttributeError, NotImplementedError):
            return None

    def describes_this_machine(self) -> bool:
        """Tells apart vendors that share a device type."""
        return True

    def load(self) -> None:
        """Check torch's version and import the vendor's package."""
        if release(torch.__version__) < release(self.oldest_torch):
            raise DeviceUnavailableError(
                f"torch {torch.__version__} is too old for {self.label}",
                f"Install torch {self.oldest_torch} or newer",
            )
        if self.package is None or sys.modules.get(self.package):
            return
        if importlib.util.find_spec(self.package) is None:
            raise DeviceUnavailableError(f"{self.package} is not installed", self.install_hint)
        try:
            importlib.import_module(self.package)
        except Exception as error:
            raise DeviceUnavailableError(
                f"{self.package} is installed but does not import ({describe(error)})",
                f"Install the {self.package} release that matches torch {torch.__version__}, "
                "and the vendor's runtime libraries",
            ) from error

    def count(self) -> int:
        """How many devices there are, without running a kernel. May raise to say why not."""
        if self.optional("is_available") is False:
            return 0
        count = self.optional("device_count")
        if count is None:
            return 1
        # Some releases count 0 devices when they are selected by UUID or MIG name, yet can use one.
        return int(count or bool(self.optional("is_available")))

    def explain_absence(self) -> DeviceUnavailableError:
        for variable in self.visibility_variables:
            if (value := os.environ.get(variable)) is not None:
                return DeviceUnavailableError(
                    f"no {self.label} device is visible with {variable}={value!r}",
                    f"Unset {variable}, or list devices that exist in it",
                )
        return DeviceUnavailableError(f"no {self.label} device was found", self.install_hint)

    def explain_failure(self, device: torch.device, error: Exception) -> DeviceUnavailableError:
        return DeviceUnavailableError(
            f"{device} is reported, but a first kernel failed ({describe(error)})",
            "Check that the driver matches this torch build and that the device has free memory",
        )

    def device(self, index: int | None) -> torch.device:
        return torch.device(self.device_type if index is None else f"{self.device_type}:{index}")

    def activate(self, device: torch.device) -> None:
        """Whatever must happen before the first tensor is placed on `device`."""

    def set_up_code(self) -> list[str]:
        """Lines that ready the device in a script that does not use greenfit."""
        return [f"import {self.package}"] if self.package else []

    def device_name(self, device: torch.device) -> str:
        return str(self.optional("get_device_name", device) or self.label)

    def facts(self, device: torch.device) -> dict[str, object]:
        """What the runtime reports, such as the driver's version."""
        return {}

    def quirks(self, device: torch.device) -> tuple[Quirk, ...]:
        return ()

    def native_bfloat16(self, device: torch.device) -> bool:
        return bool(self.optional("is_bf16_supported"))

    def synchronize(self, device: torch.device) -> None:
        """Return once all queued work is done."""
        wait = getattr(self.module, "synchronize", None)
        if wait is None:
            torch.empty(1, device=device).cpu()  # a blocking copy queues behind everything else
        elif _takes_arguments(wait):
            wait(device)
        else:
            wait()

    def end_step(self, device: torch.device) -> None:
        """Where a tracing runtime cuts its graph."""

    def graph_obstacle(self, device: torch.device) -> str | None:
        """Why a step cannot be captured here. None promises `graph`."""
        return f"no capture of a step is known to work on {self.label}"

    def graph(self, device: torch.device) -> Graph:
        raise NotImplementedError(self.graph_obstacle(device))

    def seed(self, seed: int) -> None:
        self.optional("manual_seed_all", seed)

    def empty_cache(self) -> None:
        self.optional("empty_cache")

    def memory(self, device: torch.device) -> tuple[int, int] | None:
        """Free and total bytes, where the runtime tells."""
        free_and_total: tuple[int, int] | None = self.optional("mem_get_info", device)
        return free_and_total

    def peak_memory(self, device: torch.device) -> int | None:
        peak: int | None = self.optional("max_memory_allocated", device)
        return peak

    def full_precision(self) -> AbstractContextManager[object]:
        """Turn off the vendor's own reduced float32 products, for the whole process."""
        return nullcontext()

    def reduced_precision(self) -> bool | None:
        """Whether those products are on at this moment. None if the switch cannot be read."""
        return None

    def float16_through_bfloat16(self, kind: str, *, is_backward: bool) -> bool:
        """Whether a float16 "matmul", "conv" or "rnn" may cut its operands to bfloat16 now."""
        return False

    def hidden_waits(self) -> str | None:
        """Why the host may wait for the device where neither torch nor the runtime shows it."""
        return None

    @contextmanager
    def watch_fallbacks(self, device: torch.device) -> Iterator[set[str]]:
        """Yields a set that, after the block, names the ops that were handed to the host."""
        ops: set[str] = set()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield ops
        for text in (str(warning.message) for warning in caught):
            if _FALLBACK_WARNING.search(text):
                ops.update(re.findall(r"aten::(\w+)", text) or ["unnamed"])

    def reports_every_fallback(self) -> bool:
        """Whether silence from `watch_fallbacks` proves that an op ran on the device."""
        return False


def _takes_arguments(function: Any) -> bool:
    try:
        return bool(inspect.signature(function).parameters)
    except ValueError:  # a C function with no signature
        return False


def release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:2])


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def tool_output(*command: str) -> str | None:
    """What a vendor's tool prints, or None if it is missing or fails."""
    try:
        done = subprocess.run(command, capture_output=True, timeout=3, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


@contextmanager
def overridden(owner: object, attribute: str, value: object) -> Iterator[None]:
    before = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, before)
