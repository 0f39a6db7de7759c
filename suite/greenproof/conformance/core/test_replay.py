"""Steps that are replayed from a graph: what a graph could get wrong, and a launch cannot."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch
from torch import nn

import greenfit
from greenproof import problems
from greenproof.conformance.core import test_fits, test_residency
from greenproof.conformance.expect import Expect
from greenproof.conformance.marks import limit, needs, needs_to_pass, requirement
from greenproof.device.under_test import DeviceUnderTest
from greenproof.problems import Problem
from greenproof.subjects import Branch, Tensors
from greenproof.subjects.reference import GreenfitLearner

# That fixture leaves these out for another subject.
pytestmark = [requirement("4.6"), needs("graphs"), pytest.mark.usefixtures("subject")]

REPLAYED = Branch(replay=True)
EPOCHS = 3  # the short last batch is captured in the first, checked in the second, and replayed


@dataclass(frozen=True)
class _Scheduled(greenfit.CudaBackend):
    """Shows its optimizer, as a backend with a schedule would."""

    optimizers: list[torch.optim.Optimizer] = field(default_factory=list)

    def optimizer(self, parameters: list[nn.Parameter], lr: float) -> torch.optim.Optimizer:
        self.optimizers.append(super().optimizer(parameters, lr))
        return self.optimizers[-1]


def replayed_fit(
    expect: Expect, learner: GreenfitLearner, after_epoch: Callable[[], object] | None = None
) -> Tensors:
    """A fit that fell back would pass any check, and say nothing of graphs."""
    fitted, history = learner.fit(after_epoch), learner.history
    assert history
    expect.that(not history.replay_obstacle, f"the fit fell back, as {history.replay_obstacle}")
    expect.that(history.replayed_steps > 0, "no step was replayed")
    return fitted


@limit(None)
def test_graph(expect: Expect, dut: DeviceUnderTest) -> None:
    """A capture runs nothing, and each replay reads what its inputs hold by then."""
    given, total = (torch.zeros(1000, device=dut.device) for _ in range(2))
    graph = dut.vendor.graph(dut.device)
    with graph.warming_up():
        total.add_(given * 2)
    given.fill_(1)
    with graph.capturing():
        total.add_(doubled := given * 2)
    expect.same_bits("after the capture", {"total": total}, {"total": torch.zeros(1000)})
    for count in (1, 2, 3):
        given.copy_(values := count * torch.arange(1000.0))
        graph.replay()
        expected = {"doubled": 2 * values, "total": (count + 1) * values}
        expect.same_bits(f"after replay {count}", {"doubled": doubled, "total": total}, expected)


@pytest.mark.parametrize("classify", [False, True], ids=["regress", "classify"])
def test_losses_and_predictions(
    expect: Expect, device: torch.device, seed: int, classify: bool
) -> None:
    problem = problems.fit_problem("tiny", seed, classify=classify, epochs=EPOCHS, lr=0)
    learner = GreenfitLearner(problem, device, REPLAYED)
    test_fits.expect_the_oracles_losses(expect, problem, learner, replayed_fit(expect, learner))


def test_free_run(expect: Expect, device: torch.device, seed: int) -> None:
    def fit(problem: Problem) -> Tensors:
        return replayed_fit(expect, GreenfitLearner(problem, device, replace(REPLAYED, tf32=True)))

    test_fits.expect_progress(expect, seed, {"size": "tiny", "operator": "gaussian"}, fit)


@limit(None)
def test_schedule(expect: Expect, device: torch.device, seed: int) -> None:
    """Once the rate is zero, no parameter moves by a bit."""
    problem = problems.fit_problem("tiny", seed, epochs=EPOCHS + 1)
    learner, states = GreenfitLearner(problem, device, REPLAYED), list[Tensors]()
    learner.backend = backend = _Scheduled()

    def after_epoch() -> None:
        states.append({n: p.detach().cpu().clone() for n, p in learner.model.named_parameters()})
        if len(states) == EPOCHS:
            backend.optimizers[0].param_groups[0]["lr"] = 0.0

    replayed_fit(expect, learner, after_epoch)
    *_, earlier, stopped, last = states
    unmoved = [name for name in stopped if torch.equal(earlier[name], stopped[name])]
    expect.that(not unmoved, f"an epoch of replays left {', '.join(unmoved)} unchanged")
    expect.same_bits("at a rate of zero, the parameters", last, stopped)


@needs("sync-debug-mode")
@needs_to_pass("visible-waits")
@limit(test_residency.WAITS_PER_EPOCH)
def test_waits(expect: Expect, dut: DeviceUnderTest, seed: int) -> None:
    problem = problems.fit_problem("tiny", seed, epochs=EPOCHS)
    test_residency.expect_few_waits(expect, GreenfitLearner(problem, dut.device, REPLAYED), dut)
