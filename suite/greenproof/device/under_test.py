"""Opens the device under test, `dut` for short, as the settings name it."""

import importlib
import pkgutil
import sys
import warnings
from dataclasses import dataclass, replace
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType

import torch

import greenfit
from greenfit import devices
from greenfit.devices.plugin import PlugIn
from greenfit.devices.registry import BUILT_IN
from greenfit.devices.selection import FORCE_CPU, cpu_is_forced
from greenfit.devices.vendor import describe
from greenproof import emulator
from greenproof.capture.recorder import Recorder
from greenproof.device import environment, host_guard, vulkan
from greenproof.diagnose.missing import is_refusal, names_an_op
from greenproof.numerics import tf32, torch_defaults
from greenproof.records import runs
from greenproof.support import files
from greenproof.support.errors import CommandError, Exit
from greenproof.support.settings import Settings
from greenproof.support.text import publishable
from greenproof.sweeps import transport


@dataclass(frozen=True)
class DeviceUnderTest:
    device: torch.device
    vendor: devices.Vendor
    backend: str
    notice: str | None = None

    @property
    def can(self) -> devices.Capabilities:
        return devices.capabilities(self.device)

    @property
    def is_host(self) -> bool:
        return self.vendor.name == "cpu"

    @property
    def recorder(self) -> Recorder:
        return Recorder(self.device, self.vendor)

    def end_step(self) -> None:
        """Before several downloads, or a tracing runtime compiles a program for each."""
        self.vendor.end_step(self.device)

    def synchronize(self) -> None:
        self.vendor.synchronize(self.device)

    def description(self) -> runs.Device:
        found = runs.Device(
            type=self.device.type,
            name=publishable(str(self.vendor.device_name(self.device))),
            emulated=self.vendor.emulated,
            target=self.vendor.name,
            backend=self.backend,
            on_host=self.vendor.on_host,
            facts=publishable(self.vendor.facts(self.device)),
            quirks=publishable(dict(self.vendor.quirks(self.device))),
            described=type(self.vendor) is not PlugIn,
        )
        return replace(found, on_host=found.on_host or found.is_software_renderer)


def _import_from_here(package: str) -> None:
    """The current folder supplies the package that is named, and can hide no other module."""
    folder = str(Path.cwd())
    if package in sys.modules or not (spec := PathFinder.find_spec(package, [folder])):
        return
    sys.path.append(folder)  # for the modules beside it
    if spec.loader:
        sys.modules[package] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


def import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise CommandError(f"{name!r} is not a module name. Give it as `import` takes it.")
    try:
        _import_from_here(name.partition(".")[0])
        return importlib.import_module(name)
    except EOFError:
        raise CommandError(
            f"the module {name!r} asks for input as it is imported, and a run has none to give. "
            f"Answer it beforehand; `python -c 'import {name}'` shows the question.",
            Exit.UNAVAILABLE,
        ) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            installed = [module.name for module in pkgutil.iter_modules([*sys.path, "."])]
            closest = files.nearest(name, installed) or "none"
            raise CommandError(
                f"there is no module {name!r}. Choose one that is installed, on PYTHONPATH or in "
                f"this folder; the closest is {closest}."
            ) from None
        raise CommandError(
            f"the module {name!r} fails to import ({describe(error)}). "
            f"`python -c 'import {name}'` shows where.",
            Exit.UNAVAILABLE,
        ) from None


def import_plug_in(name: str) -> ModuleType:
    """Undoes what the import does to torch's settings."""
    before = set(sys.modules)
    try:
        return import_module(name)
    finally:
        torch_defaults.restore()
        environment.note_import(name, before)


def open_device(vendor: devices.Vendor, index: int | None = None) -> torch.device:
    """Runs a kernel on it. A backend that lacks that kernel so far need only hold a tensor."""
    try:
        return devices.open_device(vendor, index, deep=True)
    except greenfit.DeviceUnavailableError as error:
        cause = error.__cause__
        if not (cause and is_refusal(cause) and names_an_op(cause)):
            raise
        if not transport.is_alive(device := devices.open_device(vendor, index)):
            remedy = "A backend needs at least aten::empty, empty_strided and copies both ways"
            raise greenfit.DeviceUnavailableError(error.reason, remedy) from cause
        return device


def _device(request: str) -> torch.device:
    name = request.strip().lower().partition(":")[0]
    if name in emulator.PERSONALITIES:
        emulator.install(name)
    vulkan.describe(name)
    for vendor in devices.vendors().values():  # an emulated tensor's device is named by its type
        if vendor.emulated and vendor.device_type == name and name not in devices.vendors():
            request = request.lower().replace(name, vendor.name, 1)
            break
    before = set(sys.modules)
    # The order is settled by the cheap check, so that a broken GPU is an error and not a CPU run.
    chosen = greenfit.get_device(request.lower() if request.lower() in devices.ORDERS else request)
    if package := (vendor := devices.vendor_of(chosen)).package:
        environment.note_import(package, before)
    return open_device(vendor, chosen.index)


def _stray_description(vendor: devices.Vendor) -> str | None:
    """A description under the wrong device type would be ignored, its `emulated` included."""
    others = [v for name, v in devices.vendors().items() if name not in BUILT_IN and not v.module]
    if type(vendor) is not PlugIn or not others:
        return None
    return (
        f"{vendor.name} is judged without a description; {type(others[0]).__name__} has the "
        f"device_type {others[0].device_type!r}"
    )


def find_dut(settings: Settings) -> DeviceUnderTest:
    """For plug-ins that are imported already. It leaves torch's settings as they are."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", devices.CpuFallbackWarning)
            device = _device(settings.device)
    except greenfit.ArgumentError:
        choices = ", ".join(
            dict.fromkeys([*devices.ORDERS, *devices.vendors(), *emulator.PERSONALITIES])
        )
        raise CommandError(
            f"unknown device {settings.device!r}. Choose one of {choices}, with an index if needed "
            "(cuda:1). A vendor's own device needs --import MODULE."
        ) from None
    except greenfit.DeviceUnavailableError as error:
        raise CommandError(f"{settings.device} is unavailable: {error}", Exit.UNAVAILABLE) from None
    vendor = devices.vendor_of(device)
    if settings.vendor not in ("", *devices.vendors()):
        choices = ", ".join(devices.vendors())
        raise CommandError(f"unknown vendor {settings.vendor!r}. Choose one of {choices}.")
    if settings.vendor not in ("", vendor.name):
        raise CommandError(
            f"{settings.vendor} is unavailable: {device} is {vendor.label} here. "
            f"Judge it as {vendor.name}, or install a torch build for {settings.vendor}.",
            Exit.UNAVAILABLE,
        )
    notices = (str(w.message) for w in caught if w.category is devices.CpuFallbackWarning)
    notice = next(notices, None) or _stray_description(vendor)
    if cpu_is_forced() and settings.device.lower() != "cpu":
        notice = f"{FORCE_CPU} is set, so the CPU is used whatever else is there"
    tf32.watch(vendor)
    return DeviceUnderTest(device, vendor, greenfit.select_backend(device).name, notice)


@cache
def open_dut(settings: Settings) -> DeviceUnderTest:
    torch_defaults.restore()  # a plug-in may have loaded itself with torch
    for module in settings.imports:
        import_plug_in(module)
    dut = find_dut(settings)
    torch_defaults.restore()  # opening a device may have imported its vendor's package
    host_guard.install(dut.device)
    return dut
