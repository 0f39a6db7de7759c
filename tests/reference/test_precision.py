"""The switches for reduced-precision products: torch's two interfaces, and a vendor's own."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import greenfit
from greenfit import devices, normal_equations
from greenfit.devices import registry
from greenfit.devices.cpu import Cpu
from greenfit.devices.vendor import overridden
from greenfit.precision import matmul_precision
from greenproof.numerics import tf32

X = np.random.RandomState(0).normal(size=(20, 3)).astype("f4")
Y = X[:, :2] ** 2


class Reduced(Cpu):
    """A device whose own reduced mode is on by default."""

    is_on = True

    def full_precision(self):
        return overridden(self, "is_on", False)

    def reduced_precision(self):
        return self.is_on


@pytest.fixture
def vendor():
    devices.register(reduced := Reduced())
    return reduced


def cuda_epoch():
    options = {"config": greenfit.FitConfig(epochs=1), "backend": greenfit.CudaBackend(tf32=False)}
    greenfit.fit(greenfit.Model(3, 2, 2), X, Y, **options)


@pytest.mark.parametrize(
    "work",
    [
        lambda: greenfit.solve(X, Y, method="device"),
        lambda: greenfit.solve(X, Y, method="hybrid"),
        lambda: greenfit.GreenKernel(3)(X, path="fast").sum().backward(),
        lambda: greenfit.Model(3, 2, 2)(X),
        cuda_epoch,
    ],
    ids=["device", "hybrid", "kernel", "model", "cuda"],
)
def test_no_product_meets_the_vendors_reduced_mode(vendor, work):
    states = set()

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.overloadpacket.__name__ in ("mm", "bmm", "addmm"):
                states.add(vendor.is_on)
            return op(*args, **kwargs or {})

    with Products():
        work()
    assert (states, vendor.is_on) == ({False}, True)


def test_the_checks_follow_a_switch_that_cannot_be_read(vendor):
    vendor.reduced_precision = lambda: None
    tf32.watch(vendor)
    with vendor.full_precision():
        assert not tf32.is_reduced(vendor)
    assert tf32.is_reduced(vendor)


@pytest.mark.parametrize(("interface", "wanted"), list(itertools.product(tf32.INTERFACES, [0, 1])))
def test_the_older_flag_can_be_read_inside_as_tunable_op_does(interface, wanted):
    with tf32.switched_on_through(interface):
        before = tf32.flags()
        with matmul_precision(tf32=bool(wanted)):
            assert torch.backends.cuda.matmul.allow_tf32 == tf32.is_allowed() == wanted
        assert tf32.flags() == before


def test_mlu_follows_torchs_global_precision(monkeypatch):
    class Flags:
        allow_tf32 = property(
            lambda _: torch.get_float32_matmul_precision() != "highest",
            lambda _, on: torch.set_float32_matmul_precision("high" if on else "highest"),
        )

    monkeypatch.setattr(torch.backends, "mlu", SimpleNamespace(matmul=Flags()), raising=False)
    mlu = registry.BUILT_IN["mlu"]
    with tf32.switched_on_through("default"):
        torch.set_float32_matmul_precision("medium")
        with mlu.full_precision():
            assert not mlu.reduced_precision()
        assert torch.get_float32_matmul_precision() == "medium"


def test_solves_that_overlap_in_two_threads_keep_and_restore_the_switches(vendor, monkeypatch):
    """The first to start is the first to end, which a plain save and restore gets wrong."""
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))
    factor, reduced = normal_equations.factorise, []

    def paused(*arguments):
        is_in, go_on = (
            (second_is_in, first_is_out) if first_is_in.is_set() else (first_is_in, second_is_in)
        )
        is_in.set()
        assert go_on.wait(60)
        reduced.append(tf32.is_reduced(vendor))
        return factor(*arguments)

    monkeypatch.setattr(normal_equations, "factorise", paused)
    with tf32.switched_on_through("allow_tf32"), ThreadPoolExecutor() as pool:
        before = tf32.flags()
        first = pool.submit(greenfit.solve, X, Y, method="device")
        assert first_is_in.wait(60)
        second = pool.submit(greenfit.solve, X, Y, method="device")
        first.result(), first_is_out.set(), second.result()
        assert (reduced, tf32.flags(), vendor.is_on) == ([False, False], before, True)
