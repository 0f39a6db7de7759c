"""The fused optimizer steps, and the steps of loss scaling. Each changes its arguments."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes
from greenproof.limits.arithmetic import IN_FORCE, in_force
from greenproof.limits.ball import as_ball
from greenproof.limits.registry import formula, primitive
from greenproof.limits.schema import Named


def _gradients(named: Named) -> list[Tensor]:
    """Unscaled in place and signed. There are none if the step is skipped."""
    if named["found_inf"] is not None and as_ball(named["found_inf"]).mid.item():
        return []
    if named["grad_scale"] is not None:
        for gradient in named["grads"]:
            gradient.div_(named["grad_scale"].reshape(()))
    return [-each if named["maximize"] else each for each in named["grads"]]


def _constant(value: Tensor | float) -> Tensor:
    return as_ball(value).reshape(())


def _moment(beta: float, step: float) -> tuple[Tensor, Tensor, Tensor]:
    """β, 1 − β and 1 − βᵗ. These cancel, so no kernel may form them in 16 bits."""
    arithmetic = IN_FORCE.get()
    with in_force(replace(arithmetic, dtype=torch.promote_types(arithmetic.dtype, torch.float32))):
        rounded = _constant(beta)
        return rounded, 1 - rounded, 1 - rounded**step


@primitive("_fused_adam_ _fused_adamw_", axes=axes.elementwise)
def _adam(op: Any, named: Named) -> None:
    lr = _constant(named["lr"])
    for n, gradient in enumerate(_gradients(named)):
        x, mean, square = (named[name][n] for name in ("self", "exp_avgs", "exp_avg_sqs"))
        step = as_ball(named["state_steps"][n]).mid.item()
        beta1, share1, correction1 = _moment(named["beta1"], step)
        beta2, share2, correction2 = _moment(named["beta2"], step)
        if "adamw" in op._schema.name:
            x.sub_(lr * named["weight_decay"] * x)
        elif named["weight_decay"]:
            gradient = gradient + named["weight_decay"] * x
        mean.copy_(beta1 * mean + share1 * gradient)
        square.copy_(beta2 * square + share2 * gradient * gradient)
        if named["amsgrad"]:
            square = named["max_exp_avg_sqs"][n].clamp_(min=square)
        divisor = (square / correction2).sqrt() + named["eps"]
        x.sub_(lr / correction1 * mean / divisor)


@primitive("_fused_sgd_", axes=axes.elementwise)
def _sgd(op: Any, named: Named) -> None:
    for n, gradient in enumerate(_gradients(named)):
        x, momentum = named["self"][n], named["momentum"]
        gradient = gradient + named["weight_decay"] * x
        if momentum:
            velocity = named["momentum_buffer_list"][n]
            if named["is_first_step"]:
                velocity.copy_(gradient)
            else:
                velocity.copy_(momentum * velocity + (1 - named["dampening"]) * gradient)
            gradient = gradient + momentum * velocity if named["nesterov"] else velocity
        x.sub_(_constant(named["lr"]) * gradient)


@formula("_amp_foreach_non_finite_check_and_unscale_")
def _unscale(gradients: list[Tensor], found: Tensor, factor: Tensor) -> None:
    if not all(torch.isfinite(each).all() for each in gradients):
        found.fill_(1)
    for gradient in gradients:
        gradient.mul_(factor.reshape(()))


@primitive("_amp_update_scale_")
def _update_scale(op: Any, named: Named) -> Tensor:
    scale: Tensor = named["self"]
    good_steps = named["growth_tracker"].add_(1)
    if as_ball(named["found_inf"]).mid.item():
        good_steps.zero_()
        return scale.mul_(named["scale_backoff_factor"])
    if good_steps.item() == named["growth_interval"]:
        good_steps.zero_()
        grown = scale * named["scale_growth_factor"]
        if as_ball(grown).mid.float().isfinite().all():
            scale.copy_(grown)
    return scale
