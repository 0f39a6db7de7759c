"""What keeps a step from being replayed, as far as that is known before its capture.

A failed capture may leave the runtime in a poor state, and Python code that a graph leaves out
shows only once it would have done something else.
"""

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from greenfit.backends import Backend
from greenfit.devices import vendor_of
from greenfit.model import Model
from greenfit.solvers import TRACEABLE

_IN_A_STEP = ("encode", "solve", "backward", "precision")  # of a backend's methods
_MODULE_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def _has_hooks(model: Model, optimizer: Optimizer) -> bool:
    return any(
        [getattr(nn.modules.module, f"_global_{kind}") for kind in _MODULE_HOOKS]
        + [getattr(module, f"_{kind}") for module in model.modules() for kind in _MODULE_HOOKS]
        + [_global_optimizer_pre_hooks, optimizer._optimizer_step_pre_hooks]
        + [_global_optimizer_post_hooks, optimizer._optimizer_step_post_hooks]
        + [p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters()]
    )


def _is_foreign(function: object) -> bool:
    return str(getattr(function, "__module__", "")).partition(".")[0] not in ("torch", "greenfit")


def _of_a_layer(layer: nn.Module) -> str | None:
    name = type(layer).__name__
    if any(map(_is_foreign, filter(callable, [layer.forward, *vars(layer).values()]))):
        return f"a graph would not run the Python code of {name}"
    is_dropout = isinstance(layer, nn.modules.dropout._DropoutNd)
    chance = layer.p if is_dropout else vars(layer).get("dropout")
    if layer.training and (chance or isinstance(layer, nn.RReLU)):
        return f"{name} draws random numbers, so that no replay could be checked"
    return None


def _of_the_optimizer(model: Model, optimizer: Optimizer) -> str | None:
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not is_fused:
        return "the optimizer is not torch's fused Adam or AdamW"
    # The others' gradients would outlive a step, in memory that the graph does not own.
    held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    if any(each.requires_grad and id(each) not in held for each in model.parameters()):
        return "the optimizer lacks a parameter that requires a gradient"
    return None


def replay_obstacle(model: Model, optimizer: Optimizer, backend: Backend) -> str | None:
    vendor, solver = vendor_of(model.device), backend.choices(model.device).loop_solver
    if why := vendor.graph_obstacle(model.device):
        return why
    if solver not in TRACEABLE:
        return f"the {solver} solver visits the host"
    own = [name for name in _IN_A_STEP if _is_foreign(getattr(backend, name))]
    if own and type(backend) is not vendor.backend_class:  # which its vendor vouches for
        return f"a graph would not run the Python code of {type(backend).__name__}.{own[0]}"
    if _has_hooks(model, optimizer):
        return "a graph would not call the hooks of the model or the optimizer"
    if torch._C._len_torch_dispatch_stack() or torch.is_anomaly_enabled():
        return "a dispatch mode or anomaly detection watches each op"
    found = _of_the_optimizer(model, optimizer), *map(_of_a_layer, model.modules())
    return next(filter(None, found), None)
