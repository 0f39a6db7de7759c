"""The compiled branch. Requirement 4.5 judges what the real compiler makes of it."""

import numpy as np
import pytest
import torch

import greenfit
from greenfit import (
    ArgumentError,
    DeviceBackend,
    FitConfig,
    Model,
    compiler,
    fit,
    fused_path,
    reference_path,
)
from greenfit.devices import vendor_of
from greenfit.operators import OPERATORS

X = np.random.RandomState(0).normal(size=(100, 3))
Y = X[:, :2] ** 2


@pytest.fixture
def graphs(monkeypatch):
    """Those that torch captures. They run eagerly, so no C++ compiler is needed."""
    captured = []

    def capture(graph, inputs):
        captured.append(graph)
        return graph.forward

    monkeypatch.setattr(type(vendor_of(torch.device("cpu"))), "compiler", staticmethod(capture))
    monkeypatch.setattr(compiler, "obstacle", lambda device: None)
    yield captured
    torch._dynamo.reset()


def fitted(backend, batch_size=25, y=Y):
    model = Model(3, 2, 2, n_anchors=8)
    config = FitConfig(epochs=3, batch_size=batch_size, inner_batch_size=60)
    return fit(model, X, y, config=config, backend=backend).train_loss


@pytest.mark.parametrize(
    ("solver", "batch_size", "y", "count"),
    [("device", 25, Y, 1), ("device64", 25, (X[:, 0] > 0).astype(int), 1), ("device", 30, Y, 2)],
    ids=["regression", "classes in float64", "a shorter last batch"],
)
def test_a_fit_takes_one_graph_per_batch_size_and_follows_the_eager_one(
    graphs, solver, batch_size, y, count
):
    losses = fitted(DeviceBackend(solver=solver, compile=True), batch_size, y)
    assert len(graphs) == count
    assert all("cholesky_ex" in graph.code for graph in graphs)
    assert losses == pytest.approx(fitted(DeviceBackend(solver=solver), batch_size, y), rel=1e-3)


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("seed", range(5))
def test_the_fused_formulas_and_their_gradients_are_the_references(operator, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = (7, 3), (5, 3), (2, 3), (2,), (5,), (7, 5)
    *inputs, upstream = (torch.randn(s, generator=generator, dtype=torch.float64) for s in shapes)
    z, *rest = (each.requires_grad_() for each in inputs)
    parameters, mask = reference_path.Parameters(*rest), (torch.arange(3) <= seed % 3).double()
    found = fused_path.features(operator, parameters, mask, z)
    expected = reference_path.features(OPERATORS[operator], parameters, mask, z)
    torch.testing.assert_close(
        (found, *torch.autograd.grad(found, inputs, upstream)),
        (expected, *torch.autograd.grad(expected, inputs, upstream)),
    )


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: DeviceBackend(compile=True, mixed="half"), "omit it or mixed"),
        (lambda: fitted(DeviceBackend(compile=True, solver="hybrid")), 'give solver="device"'),
        (lambda: greenfit.CpuBackend(compile=True), "DeviceBackend"),
    ],
)
def test_what_cannot_be_compiled_is_refused(attempt, message):
    with pytest.raises(ArgumentError, match=message):
        attempt()


def test_a_vendors_backend_is_compiled_although_its_choices_do_not_say_so(graphs):
    class Older(DeviceBackend):
        def choices(self, device):
            return DeviceBackend(solver="device").choices(device)

    fitted(Older(compile=True))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CXX": "no-such-compiler"}, "fails on cpu"),
        ({"TORCHDYNAMO_DISABLE": "1"}, "is switched off"),
    ],
)
def test_without_a_compiler_the_error_names_the_remedy(shell, variables, cause):
    script = """
        import greenfit, torch
        model, backend = greenfit.Model(3, 2, 2), greenfit.DeviceBackend(compile=True)
        try:
            greenfit.fit(model, torch.eye(3), torch.ones(3, 2), backend=backend)
        except greenfit.ArgumentError as error:
            print(error)
    """
    shell.write("script.py", script)
    empty = str(shell.folder / "cache")
    done = shell.python("script.py", TORCHINDUCTOR_CACHE_DIR=empty, **variables)
    assert done.out.startswith(f"compile needs a compiler, and torch.compile {cause}")
    assert "install a C++ compiler" in done.out
