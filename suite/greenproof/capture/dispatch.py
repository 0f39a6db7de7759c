"""Dispatch modes that also work on tracing runtimes, and what they need to know of an op."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from greenproof.capture.call import Call
from greenproof.limits import registry
from greenproof.limits.registry import Trait

_C: Any = torch._C
_KEYS = _C.DispatchKey
_has_kernel = _C._dispatch_has_kernel_for_dispatch_key
_VIEWS_THAT_COMPUTE = _C.DispatchKeySet(_KEYS.Conjugate).add(_KEYS.Negative).add(_KEYS.ZeroTensor)
_AUTOCAST = [key for name, key in _KEYS.__members__.items() if name.startswith("Autocast")]


def hide_from_dynamo(function: Callable[..., Any], *, with_callees: bool = True) -> bool:
    """Keeps torch.compile out of a function, if this torch can."""
    frames = _C._dynamo.eval_frame
    if can := hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        inner = actions.SKIP if with_callees else actions.DEFAULT
        frames.set_code_exec_strategy(
            function.__code__, frames._FrameExecStrategy(actions.SKIP, inner)
        )
    return can


class Watcher(TorchDispatchMode):
    """Sees each op, in the backward pass too."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """That imports it, and wraps each call. `hide_from_dynamo` does the same once."""
        return not hide_from_dynamo(cls.__torch_dispatch__)

    def handle(self, call: Call) -> Any:
        """Return `proceed(call)`, with whatever is to be done around it."""
        raise NotImplementedError

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with with_conjugate_views():
            return self.handle(Call(op, args, kwargs or {}))


def with_conjugate_views() -> AbstractContextManager[None]:
    """Inside a mode, torch ignores them and their like, so that `pinv` of a complex is wrong."""
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    guard: AbstractContextManager[None] = _C._ForceDispatchKeyGuard(
        included, excluded - _VIEWS_THAT_COMPUTE
    )
    return guard


@contextmanager
def with_autocast(op: Any, *further_keys: Any) -> Iterator[bool]:
    """As the ops inside `op` would have it with no mode: the caller's, unless `op` has used it.

    Says whether it is on. It cannot be nested, until another op has been dispatched.
    """
    included, excluded = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    name = "aten::bilinear" if op.name() == "aten::_trilinear" else op.name()  # as it is called
    if not _C._dispatch_has_kernel(name):
        yield False
        return
    with _C._RestorePythonTLSSnapshot():
        of_the_caller = _C._dispatch_tls_local_exclude_set()
        keys = [key for key in (*_AUTOCAST, *further_keys) if not of_the_caller.has(key)]
        keys = [key for key in keys if not _has_kernel(name, key)]
        for key in *keys, _KEYS.PythonTLSSnapshot:
            excluded = excluded.remove(key)
        with _C._ForceDispatchKeyGuard(included, excluded):
            yield any(key in _AUTOCAST for key in keys)


def decompose(call: Call, mode: Watcher) -> Any:
    """Runs a composite op, and lets `mode` see its parts."""
    with with_autocast(call.op, _KEYS.ADInplaceOrView):
        _push_mode(mode)
        try:
            return call.op._op_dk(_KEYS.CompositeImplicitAutograd, *call.args, **call.kwargs)
        finally:
            _pop_mode()


def _own_key(call: Call) -> Any:
    keys = [_C._dispatch_key_for_device(x.device.type) for x in call.tensors[:1]]
    keys.append("CompositeExplicitAutograd")
    own = (key for key in keys if _has_kernel(call.op.name(), key))
    return next((getattr(_KEYS, key) for key in own), None)


def can_be_unwrapped(call: Call) -> bool:
    """Whether it is a custom op, with a kernel for its dense operands on the host."""
    if call.op.namespace == "aten":
        return False
    are_dense = all(_C._dispatch_keys(x).has(_KEYS.CPU) for x in call.tensors)
    return are_dense and _own_key(call) is not None


def unwrap(call: Call, mode: Watcher) -> Any:
    """Runs an op's own kernel, and lets `mode` see the ops that it calls."""
    key = _own_key(call) or _KEYS.CompositeExplicitAutograd
    _push_mode(mode)
    try:
        with _C._SetExcludeDispatchKeyGuard(_KEYS.PythonTLSSnapshot, False):
            return call.op._op_dk(key, *call.args, **call.kwargs)
    finally:
        _pop_mode()


def proceed(call: Call) -> Any:
    if "device" not in call.kwargs or any(not tensor.is_cpu for tensor in call.tensors):
        return call.op(*call.args, **call.kwargs)
    # A mode runs with functionalization off, and a lazy or XLA tensor born so can have no views.
    with _C._SetExcludeDispatchKeyGuard(_C.DispatchKey.Functionalize, False):
        return call.op(*call.args, **call.kwargs)


@cache
def tensor_positions(op: Any) -> list[int]:
    """Of the arguments for which the op takes a tensor and refuses a number."""
    if not hasattr(op, "_schema") or _C._should_allow_numbers_as_tensors(op._opname):
        return []
    arguments = enumerate(op._schema.arguments)
    return [i for i, a in arguments if isinstance(a.type, torch.TensorType) and not a.kwarg_only]


def numbers_as_tensors(op: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """The dispatcher unwraps a number that stands for a tensor, and few ops wrap it again."""

    def wrapped(number: float) -> torch.Tensor:
        other = next((each for each in args if isinstance(each, torch.Tensor)), None)
        if other is not None:
            return torch.tensor(number, dtype=torch.result_type(other, number), device="cpu")
        dtype = torch.float64 if isinstance(number, float) else None
        return torch.tensor(number, dtype=dtype, device="cpu")

    positions = tensor_positions(op)
    return tuple(
        wrapped(each) if isinstance(each, int | float) and i in positions else each
        for i, each in enumerate(args)
    )


@cache
def computes(op: Any) -> bool:
    if op.namespace in ("prim", "profiler") or registry.has(op, Trait.BOOKKEEPING):
        return False
    return not (op.is_view or torch.Tag.inplace_view in op.tags)


@cache
def is_composite(op: Any, device_type: str) -> bool:
    """Whether torch takes the op apart into others, and the device has no kernel for it."""
    is_known, composite = _C._dispatch_has_kernel(op.name()), "CompositeImplicitAutograd"
    if not (is_known and _has_kernel(op.name(), composite)):
        return False
    is_explicit = _has_kernel(op.name(), "CompositeExplicitAutograd")
    return not (is_explicit or has_own_kernel(op, device_type))


def has_own_kernel(op: Any, device_type: str) -> bool:
    return bool(_has_kernel(op.name(), _C._dispatch_key_for_device(device_type)))


def without_modes() -> AbstractContextManager[None]:
    """Plain torch. A backend made of Python modes takes over host ops as well."""
    plain: AbstractContextManager[None] = _C.DisableTorchFunction()
    return _with_modes_popped(plain) if _C._len_torch_dispatch_stack() else plain


@contextmanager
def _with_modes_popped(guard: AbstractContextManager[None]) -> Iterator[None]:
    modes = [_pop_mode() for _ in range(_C._len_torch_dispatch_stack())]
    try:
        with guard:
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


def without_autograd() -> AbstractContextManager[None]:
    """Inference mode, without torch's wrapper, which costs as much as a small op."""
    guard: AbstractContextManager[None] = _C._InferenceMode(True)
    return guard


def is_tracing() -> bool:
    """As torch.export does. A watcher's own ops would become part of the trace."""
    keys = _C._TorchDispatchModeKey
    return any(_C._get_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY))
