"""What the shadow does with each kind of op."""

from typing import Any, Literal

import torch

from greenproof.capture.dispatch import computes, is_composite
from greenproof.limits import registry, schema
from greenproof.limits.registry import Trait
from greenproof.records.shadows import HOST
from greenproof.shadow.collectives import plans

# These change nothing, have no memory, or are told the strides of memory that is laid out anew.
_UNCHECKED_VIEWS = "_efficientzerotensor _reshape_alias alias as_strided detach lift_fresh"
# The kernels of these namespaces only call other ops, c10d's among them.
_WRAPPERS = "_c10d_functional", "_dtensor", "fsdp"
WITHOUT_VALUES = "barrier", "monitored_barrier_", "wait_tensor", "_wrap_tensor_autograd"

Treatment = Literal[
    "pass", "view", "allocate", "decompose", "unwrap", "collective", "judge", "product", "opaque"
]


def treatment_of(op: Any, device_type: str) -> Treatment:
    if not isinstance(op, torch._ops.OpOverload):
        return "opaque"
    if is_composite(op, device_type):  # autograd does that, unless inference mode is on
        return "decompose"
    if op.namespace == "c10d" or op.namespace in _WRAPPERS:
        if op._opname in (*plans.OPS, *WITHOUT_VALUES):
            return "collective"
        if op.namespace in _WRAPPERS:
            return "unwrap"
    if registry.has(op, Trait.ALLOCATES) and not schema.written_names(op):
        return "allocate"
    if device_type != HOST and not computes(op) and registry.has(op, Trait.MOVES):
        return "pass" if schema.base_name(op) in _UNCHECKED_VIEWS.split() else "view"
    return "pass" if not computes(op) else "product" if registry.kinds_of_product(op) else "judge"
