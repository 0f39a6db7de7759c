"""The fused optimizer steps, and the steps of loss scaling. Each changes its arguments."""

from typing import Any

import torch
from torch import Tensor

from greenproof.limits import axes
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
    """As a ball, since a kernel may round it before it forms 1 − βᵗ, which cancels."""
    return as_ball(value).reshape(())


@primitive("_fused_adam_ _fused_adamw_", axes=axes.elementwise)
def _adam(op: Any, named: Named) -> None:
    lr, beta1, beta2 = (_constant(named[name]) for name in ("lr", "beta1", "beta2"))
    for n, gradient in enumerate(_gradients(named)):
        x, mean, square = (named[name][n] for name in ("self", "exp_avgs", "exp_avg_sqs"))
        step = as_ball(named["state_steps"][n]).mid.item()
        if "adamw" in op._schema.name:
            x.sub_(lr * named["weight_decay"] * x)
        elif named["weight_decay"]:
            gradient = gradient + named["weight_decay"] * x
        mean.copy_(beta1 * mean + (1 - beta1) * gradient)
        square.copy_(beta2 * square + (1 - beta2) * gradient * gradient)
        if named["amsgrad"]:
            square = named["max_exp_avg_sqs"][n].clamp_(min=square)
        divisor = (square / (1 - beta2**step)).sqrt() + named["eps"]
        x.sub_(lr / (1 - beta1**step) * mean / divisor)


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
