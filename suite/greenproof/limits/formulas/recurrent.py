"""Recurrent cells and networks, and LSTM layers as oneDNN, cuDNN, MIOpen and MPS fuse them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from greenproof.limits.ball import observed
from greenproof.limits.registry import NoLimit, Sparsity, Trait, formula, primitive
from greenproof.limits.schema import Named, either

_LSTM = 2  # the `mode` of cuDNN, MIOpen and oneDNN


def _plus(x: Tensor, other: Tensor | None) -> Tensor:
    return x if other is None else x + other


class _Step(NamedTuple):
    gates: list[Tensor]  # after their activations
    old_cell: Tensor
    cell: Tensor

    @classmethod
    def of(cls, scores: Tensor, old_cell: Tensor) -> "_Step":
        i, f, g, o = scores.chunk(4, -1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        return cls([i, f, g, o], old_cell, f * old_cell + i * g)

    @property
    def hidden(self) -> Tensor:
        return self.gates[3] * self.cell.tanh()

    def backward(self, by_hidden: Tensor, by_cell: Tensor | None) -> tuple[Tensor, Tensor]:
        """The gradients of the gates' scores and of the old cell."""
        (i, f, g, o), squashed = self.gates, self.cell.tanh()
        by_cell = _plus(by_hidden * o * (1 - squashed * squashed), by_cell)
        factors = g * i * (1 - i), self.old_cell * f * (1 - f), i * (1 - g * g)
        by_scores = [*(by_cell * each for each in factors), by_hidden * squashed * o * (1 - o)]
        return torch.cat(by_scores, -1), by_cell * f


@formula("_thnn_fused_lstm_cell")
def _lstm_cell(x: Tensor, h: Tensor, cell: Tensor, x_bias: Any, h_bias: Any) -> list[Tensor]:
    step = _Step.of(_plus(x, x_bias) + _plus(h, h_bias), cell)
    return [step.hidden, step.cell, torch.cat(step.gates, -1)]


@formula("_thnn_fused_lstm_cell_backward_impl")
def _lstm_cell_backward(
    by_hidden: Any, by_cell: Any, old_cell: Tensor, cell: Tensor, gates: Tensor, has_bias: bool
) -> list[Tensor | None]:
    by_hidden = torch.zeros_like(cell) if by_hidden is None else by_hidden
    by_scores, by_old = _Step(list(gates.chunk(4, -1)), old_cell, cell).backward(by_hidden, by_cell)
    return [by_scores, by_old, by_scores.sum(0) if has_bias else None]


@formula("_thnn_fused_gru_cell")
def _gru_cell(x: Tensor, h: Tensor, old: Tensor, x_bias: Any, h_bias: Any) -> list[Tensor]:
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _plus(x, x_bias).chunk(3, 1), _plus(h, h_bias).chunk(3, 1)
    reset, keep = (x_r + h_r).sigmoid(), (x_z + h_z).sigmoid()
    new = (x_n + reset * h_n).tanh()
    return [(1 - keep) * new + keep * old, torch.cat([reset, keep, new, old, h_n * 1], 1)]


@formula("_thnn_fused_gru_cell_backward")
def _gru_cell_backward(gradient: Tensor, saved: Tensor, has_bias: bool) -> list[Tensor]:
    reset, keep, new, old, h_n = saved.chunk(5, 1)
    by_new = gradient * (1 - keep) * (1 - new * new)
    by_reset = by_new * h_n * reset * (1 - reset)
    by_keep = gradient * (old - new) * keep * (1 - keep)
    by_x, by_h = (torch.cat([by_reset, by_keep, last], 1) for last in (by_new, by_new * reset))
    return [by_x, by_h, gradient * keep, *([by_x.sum(0), by_h.sum(0)] if has_bias else [])]


class _Direction:
    """One direction of one LSTM layer, on inputs of [time, batch, features].

    Bounds grow with each pass through the recurrent weights. So where the device's own hidden
    states are `known`, each step starts from those.
    """

    def __init__(
        self,
        x: Tensor,
        weights: Sequence[Tensor],
        start: tuple[Tensor, Tensor],
        reverse: bool,
        known: Tensor | None = None,
    ) -> None:
        self.x, self.weights = x, weights
        self.times = list(reversed(range(len(x))) if reverse else range(len(x)))
        scores = functional.linear(x, weights[0], weights[2] + weights[3] if weights[2:] else None)
        hidden, cell = start
        self.steps: dict[int, _Step] = {}
        self.before: dict[int, Tensor] = {}
        for time in self.times:
            self.before[time] = hidden
            step = self.steps[time] = _Step.of(scores[time] + hidden @ weights[1].T, cell)
            hidden, cell = step.hidden if known is None else known[time], step.cell
        self.y = torch.stack([self.steps[time].hidden for time in range(len(x))])
        self.end = self.y[self.times[-1]], cell

    def backward(self, by_y: Any, by_hidden: Any, by_cell: Any) -> list[Tensor]:
        """The gradients of x, of the four weights, and of the first hidden and cell states."""
        by_y, by_time = torch.zeros_like(self.y) if by_y is None else by_y, {}
        for time in reversed(self.times):
            by_time[time], by_cell = self.steps[time].backward(
                _plus(by_y[time], by_hidden), by_cell
            )
            by_hidden = by_time[time] @ self.weights[1]
        by_scores, before = (
            torch.stack([each[time] for time in range(len(by_y))])
            for each in (by_time, self.before)
        )
        rows = by_scores.flatten(0, 1)
        by_weights = [rows.T @ self.x.flatten(0, 1), rows.T @ before.flatten(0, 1)]
        return [by_scores @ self.weights[0], *by_weights, *[rows.sum(0)] * 2, by_hidden, by_cell]


def _require_plain_lstm(named: Named) -> None:
    drops = named.get("dropout") and named["train"] and named["num_layers"] > 1
    if named.get("mode", _LSTM) != _LSTM or named.get("proj_size") or named.get("batch_sizes"):
        raise NoLimit("of whole recurrent layers, only LSTM on padded input has a formula")
    if drops:
        raise NoLimit("its dropout mask is not returned")


def _one_direction(named: Named, known: Tensor | None) -> _Direction:
    _require_plain_lstm(named)
    x, *weights, hidden, cell = list(named.values())[:7]
    start = hidden.reshape(hidden.shape[-2:]), cell.reshape(cell.shape[-2:])
    return _Direction(
        x, weights if named["has_biases"] else weights[:2], start, named["reverse"], known
    )


@primitive("mkldnn_rnn_layer", Trait.RNN)
def _layer(op: Any, named: Named) -> list[Tensor]:
    x = named["input"]
    unknown = x.new_zeros(*x.shape[:2], named["hidden_size"])
    known = observed(0, unknown)
    layer = _one_direction(named, None if known is unknown else known)
    return [layer.y, *(each.reshape(named["hx_"].shape) for each in layer.end)]


@primitive("mkldnn_rnn_layer_backward", Trait.RNN | Trait.TRUSTS_POSITIONS, sparsity=Sparsity.STEPS)
def _layer_backward(op: Any, named: Named) -> list[Tensor | None]:
    by_y, *by_ends = (named[name] for name in ("grad_output", "grad_hy", "grad_cy"))
    by_ends = [None if each is None else each.reshape(each.shape[-2:]) for each in by_ends]
    gradients = _one_direction(named, named["output"]).backward(by_y, *by_ends)
    by_start = [each.reshape(named["hx_"].shape) for each in gradients[5:]]
    return [*gradients[:3], *(gradients[3:5] if named["has_biases"] else [None] * 2), *by_start]


def _stack(named: Named) -> list[list[_Direction]]:
    _require_plain_lstm(named)
    x = named["input"].transpose(0, 1) if named["batch_first"] else named["input"]
    weights, sides = either(named, "weight", "params"), 1 + named["bidirectional"]
    hidden, cell = (named["hx"], named["cx"]) if "cx" in named else named["hx"]
    each, layers = len(weights) // len(hidden), []
    for first in range(0, len(hidden), sides):
        layers.append(
            [
                _Direction(x, weights[n * each : (n + 1) * each], (hidden[n], cell[n]), n > first)
                for n in range(first, first + sides)
            ]
        )
        x = torch.cat([side.y for side in layers[-1]], -1)
    return layers


@primitive("_cudnn_rnn _lstm_mps miopen_rnn", Trait.RNN)
def _layers(op: Any, named: Named) -> list[Tensor]:
    layers = _stack(named)
    y = torch.cat([side.y for side in layers[-1]], -1)
    ends = zip(*(side.end for layer in layers for side in layer), strict=True)
    return [y.transpose(0, 1) if named["batch_first"] else y, *map(torch.stack, ends)]


@primitive(
    "_cudnn_rnn_backward lstm_mps_backward miopen_rnn_backward", Trait.RNN | Trait.TRUSTS_POSITIONS
)
def _layers_backward(op: Any, named: Named) -> list[Any]:
    layers, by_y = _stack(named), either(named, "grad_output", "grad_y")
    if by_y is not None and named["batch_first"]:
        by_y = by_y.transpose(0, 1)
    found: list[list[Tensor]] = []
    for depth, layer in reversed(list(enumerate(layers))):
        by_sides = [None] * len(layer) if by_y is None else by_y.chunk(len(layer), -1)
        ends = named["grad_hy"], named["grad_cy"]
        sides = [
            side.backward(
                by_sides[n], *(e if e is None else e[depth * len(layer) + n] for e in ends)
            )
            for n, side in enumerate(layer)
        ]
        found, by_y = sides + found, sum((side[0] for side in sides[1:]), sides[0][0])
    count = len(layers[0][0].weights)
    by_weights = [gradient for side in found for gradient in side[1 : 1 + count]]
    by_start = [torch.stack([side[n] for side in found]) for n in (5, 6)]
    by_x = by_y.transpose(0, 1) if named["batch_first"] else by_y
    return [by_x, by_start, by_weights] if "params" in named else [by_x, *by_start, by_weights]


def _whole_step(name: str, x: Tensor, h: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    """`x` and `h` are the input's and the hidden state's share of the gates."""
    if name == "lstm":
        step = _Step.of(x + h, cell)
        return step.hidden, step.cell
    if name == "gru":  # whose hidden state comes as `cell` too
        (x_r, x_z, x_n), (h_r, h_z, h_n) = x.chunk(3, 1), h.chunk(3, 1)
        new, keep = (x_n + (x_r + h_r).sigmoid() * h_n).tanh(), (x_z + h_z).sigmoid()
        return (state := new + keep * (cell - new)), state
    return (x + h).tanh() if name == "rnn_tanh" else (x + h).relu(), cell


@primitive("gru lstm rnn_relu rnn_tanh", Trait.RNN)
def _network(op: Any, named: Named) -> Any:
    """The public op as a whole, whichever fused one a backend takes. Its limit grows each step."""
    name, directions = op.overloadpacket.__name__, 1 + named["bidirectional"]
    count = 4 if named["has_biases"] else 2
    is_plain = len(named["params"]) == count * directions * named["num_layers"]
    if "input" not in named or not is_plain or (named["dropout"] and named["train"]):
        raise NoLimit("it has packed sequences, projections or dropout")
    x = named["input"].transpose(0, 1) if named["batch_first"] else named["input"]
    hidden, cells = named["hx"] if name == "lstm" else [named["hx"]] * 2
    ends = []
    for layer in range(named["num_layers"]):
        passes = []
        for index in range(layer * directions, (layer + 1) * directions):
            x_weight, h_weight, *biases = named["params"][count * index : count * (index + 1)]
            x_bias, h_bias = biases or (None, None)
            h, cell, states = hidden[index], cells[index], {}
            of_x = functional.linear(x, x_weight, x_bias)
            for step in range(len(x))[:: -1 if index % directions else 1]:
                of_h = functional.linear(h, h_weight, h_bias)
                h, cell = _whole_step(name, of_x[step], of_h, cell)
                states[step] = h
            passes.append(torch.stack([states[step] for step in range(len(x))]))
            ends.append((h, cell) if name == "lstm" else (h,))
        x = torch.cat(passes, -1)
    return x.transpose(0, 1) if named["batch_first"] else x, *map(
        torch.stack, zip(*ends, strict=True)
    )
