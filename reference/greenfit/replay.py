"""Takes a fit's steps by replaying a graph, and launches them wherever that could differ.

A graph holds addresses and numbers, and runs no Python. So a batch is copied into the graph's own
inputs, the learning rate lives in a tensor, and any other change asks for a new capture.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from greenfit.backends import Backend
from greenfit.data import Batch
from greenfit.devices import vendor_of
from greenfit.devices.graphs import Graph
from greenfit.devices.vendor import describe
from greenfit.model import Model
from greenfit.replay_obstacles import replay_obstacle

# Of the change that the launched step makes. Both run the same kernels, and usually agree bitwise.
TOLERANCE = 2.0**-5


def _state(model: Model, optimizer: Optimizer) -> dict[str, list[Tensor]]:
    """All that a step may change, by its kind."""
    found: dict[str, list[Tensor]] = defaultdict(list)
    found.update(parameters=[*model.parameters()], buffers=[*model.buffers()])
    for of_parameter in optimizer.state.values():
        for kind, tensor in of_parameter.items():
            found[kind].append(tensor)
    return found


def _frozen(value: object) -> object:
    """What a graph keeps of it: the address of a device's tensor, and otherwise the value."""
    if isinstance(value, Tensor):
        return value.tolist() if value.is_cpu else (value.data_ptr(), value.requires_grad)
    return [*map(_frozen, value)] if isinstance(value, list | tuple) else repr(value)


def _constants(model: Model, optimizer: Optimizer) -> object:
    settings = [{"type": type(module)} | vars(module) for module in model.modules()]
    named = [item for each in (*settings, *optimizer.param_groups) for item in each.items()]
    public = [(name, value) for name, value in named if name != "lr" and name[0] != "_"]
    return _frozen([*_state(model, optimizer).values(), public])


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten().float() for tensor in tensors])


@dataclass
class CapturedStep:
    graph: Graph
    inputs: Batch
    outputs: Tensor
    is_checked: bool = False

    def load(self, batch: Batch) -> None:
        for own, given in zip(self.inputs, batch, strict=True):
            if own is not None and given is not None:
                own.copy_(given)

    def result(self) -> Tensor:
        """A copy, since the next replay overwrites the outputs."""
        return self.outputs.clone()

    def __call__(self, batch: Batch) -> Tensor:
        self.load(batch)
        self.graph.replay()
        return self.result()


class Replayer:
    """Stands in for `launch`, which takes a whole step and returns 0-d tensors.

    Of each batch size, the first step is launched and then captured, the second is both launched
    and replayed for comparison, and the others are replayed.
    """

    def __init__(
        self, launch: Callable[[Batch], Sequence[Tensor]], model: Model, optimizer: Optimizer
    ) -> None:
        self.launch, self.model, self.optimizer = launch, model, optimizer
        self.captured: dict[int, CapturedStep] = {}
        self.constants: object = None
        self.rates: list[Tensor] = []
        self.replayed_steps = 0
        self.obstacle: str | None = None

    def begin_epoch(self, backend: Backend) -> None:
        """The caller's code runs between epochs, and may have changed anything."""
        if not self.obstacle and (why := replay_obstacle(self.model, self.optimizer, backend)):
            self._fall_back(why)
        if self.obstacle:
            return
        if _constants(self.model, self.optimizer) != self.constants:
            self.captured.clear()
            self.rates = [self.model.bias.new_empty(()) for _ in self.optimizer.param_groups]
        self.load_rates()

    def load_rates(self) -> None:
        for rate, group in zip(self.rates, self.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"])

    def __call__(self, batch: Batch) -> Sequence[Tensor]:
        if self.obstacle:
            return self.launch(batch)
        if not (step := self.captured.get(len(batch.outer))):
            return self._launch_and_capture(batch)
        if not step.is_checked:
            return self._launch_and_check(step, batch)
        self.replayed_steps += 1
        return step(batch).unbind()

    def _fall_back(self, why: str) -> None:
        self.obstacle = why
        self.captured.clear()
        logging.getLogger("greenfit").warning(
            "greenfit launches each step and replays no graph, as %s. "
            "CudaBackend(replay=False) does so without this note.",
            why,
        )

    @contextmanager
    def _capturable_optimizer(self) -> Iterator[None]:
        """Only meanwhile: schedulers expect a number, and torch warns of a launched step."""
        groups = self.optimizer.param_groups
        before = [{name: group[name] for name in ("lr", "capturable")} for group in groups]
        for group, rate in zip(groups, self.rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.update(settings)

    def _launch_and_capture(self, batch: Batch) -> Sequence[Tensor]:
        graph = vendor_of(self.model.device).graph(self.model.device)
        inner = None if batch.inner is None else batch.inner.clone()
        inputs = Batch(batch.outer.clone(), inner, batch.mask.clone())
        with graph.warming_up():
            launched = self.launch(inputs)
        try:
            with self._capturable_optimizer(), graph.capturing():
                outputs = _flat(self.launch(inputs))
        except RuntimeError as error:
            self._fall_back(f"the capture failed ({describe(error.__context__ or error)})")
        else:
            self.captured[len(batch.outer)] = CapturedStep(graph, inputs, outputs)
            self.constants = _constants(self.model, self.optimizer)
        return launched

    def _launch_and_check(self, step: CapturedStep, batch: Batch) -> Sequence[Tensor]:
        """The launched step is the one that counts. This reads one number on the host."""
        state = _state(self.model, self.optimizer).values()
        tensors = [tensor for kind in state for tensor in kind]
        saved, before = [tensor.detach().clone() for tensor in tensors], [*map(_flat, state)]
        outputs, replayed = step(batch), [*map(_flat, state)]
        with torch.no_grad():
            for tensor, value in zip(tensors, saved, strict=True):
                tensor.copy_(value)
        launched = self.launch(batch)
        expected = _flat(launched)
        agreements = [((outputs - expected).abs() <= TOLERANCE * expected.abs()).all()]
        for start, found, end in zip(before, replayed, map(_flat, state), strict=True):
            agreements.append((found - end).norm() <= TOLERANCE * (end - start).norm())
        # A step that diverged ends the fit, and says nothing about the graph.
        step.is_checked = bool(torch.stack(agreements).all() | ~expected.isfinite().all())
        if not step.is_checked:
            self._fall_back("the first replay differed from the launched step")
        return launched
