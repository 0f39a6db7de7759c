"""A rebuilt plug-in is another driver, whatever its version says."""

import importlib
import sys
from types import SimpleNamespace

import pytest

from greenfit import devices
from greenfit.devices.registry import ENTRY_POINT_GROUP
from greenproof.device import environment, under_test


@pytest.mark.parametrize("group", ["torch.backends", ENTRY_POINT_GROUP])
def test_a_plug_in_that_loads_by_entry_point_has_a_checksum(shell, monkeypatch, group):
    shell.write("acme_kernels-1.dist-info/METADATA", "Name: acme_kernels")
    shell.write("acme_kernels-1.dist-info/entry_points.txt", f"[{group}]\nacme = acme_kernels:load")
    monkeypatch.syspath_prepend(shell.folder)
    module = SimpleNamespace(__file__=str(shell.folder / "acme_kernels.py"))
    monkeypatch.setitem(sys.modules, "acme_kernels", module)
    checksums = set()
    for build in "# first", "# second":
        shell.write("acme_kernels.py", build)
        checksums.add(environment.of_plug_ins([], devices.Vendor())["plug_ins"]["acme_kernels"])
    assert len(checksums) == 2


def test_a_vendors_package_counts_with_its_kernel_files(shell, monkeypatch):
    (shell.folder / "torch_rebuilt").mkdir()
    shell.write("torch_rebuilt/__init__.py", "")
    monkeypatch.syspath_prepend(shell.folder)
    monkeypatch.setitem(sys.modules, "torch_rebuilt", importlib.import_module("torch_rebuilt"))
    vendor, checksums = devices.Vendor(), set()
    vendor.package = "torch_rebuilt"
    for build in "first", "second":
        shell.write("torch_rebuilt/cos.spv", build)
        checksums.add(environment.of_plug_ins([], vendor)["plug_ins"]["torch_rebuilt"])
    assert len(checksums) == 2


def test_a_module_that_comes_with_a_plug_in_counts(shell, monkeypatch):
    shell.write("front.py", "import back")
    shell.write("back.py", "")
    monkeypatch.syspath_prepend(shell.folder)
    under_test.import_plug_in("front")
    checksums = set()
    for build in "# first", "# second":
        shell.write("back.py", build)
        checksums.add(environment.of_plug_ins(["front"], devices.Vendor())["plug_ins"]["front"])
    del sys.modules["front"], sys.modules["back"]
    assert len(checksums) == 2


@pytest.mark.parametrize("file", ["torch_early/libkernels.so", "torch_early/cos.cpp", "build/a.so"])
def test_a_module_counts_with_the_code_of_its_package(shell, monkeypatch, file):
    package = shell.write("torch_early/backend.py", "").parent
    (package / "lib").symlink_to("../build"), (package / "itself").symlink_to(".")
    monkeypatch.syspath_prepend(shell.folder)
    under_test.import_plug_in(name := "torch_early.backend")
    checksums = set()
    for build in "first", "second":
        shell.write(file, build)
        checksums.add(environment.of_plug_ins([name], devices.Vendor())["plug_ins"][name])
    del sys.modules[name], sys.modules["torch_early"]
    assert len(checksums) == 2
