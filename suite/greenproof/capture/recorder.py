"""Makes the recordings, for the sweeps, the models and the shadow."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from greenfit.devices import Vendor
from greenproof.capture import copies, side_effects
from greenproof.capture.call import Call
from greenproof.capture.dispatch import Watcher, computes, proceed
from greenproof.capture.recording import Recording
from greenproof.limits import registry
from greenproof.limits.arithmetic import Conventions
from greenproof.limits.registry import Trait
from greenproof.limits.schema import Outputs
from greenproof.numerics import tf32

_NONE = Conventions()


class Recorder:
    def __init__(self, device: torch.device, vendor: Vendor) -> None:
        self.device, self.vendor = device, vendor
        self._is_tracing = type(vendor).end_step is not Vendor.end_step

    def _operand_roundoff(self, call: Call, kind: str) -> float:
        """How far TF32 or the like may cut the operands of a product that runs now."""
        if str(call.main_type).startswith("float8"):  # which TF32 holds exactly
            return 0.0
        if call.main_type != "float16":
            return tf32.operand_roundoff(self.vendor, kind)
        if call.has(Trait.ATTENTION):
            return 0.0
        is_backward = "backward" in call.name or torch._C._current_autograd_node() is not None
        return tf32.BFLOAT16_CUT * self.vendor.float16_through_bfloat16(
            kind, is_backward=is_backward
        )

    def packing(self, op: str) -> str:
        if op.endswith("_for_cpu"):
            return torch.backends.cpu.get_cpu_capability()
        return "" if self.device.type != "cuda" else "rocm" if torch.version.hip else "cuda"

    def conventions(self, call: Call) -> Conventions:
        if not (kinds := registry.kinds_of_product(call.op)):
            return _NONE
        # ROCm's AOTriton did so until 0.11, which came with torch 2.9. AMD's own builds of earlier
        # releases may have a later one.
        may_use_base_2 = bool(torch.version.hip) and torch.__version__ < (2, 9)  # type: ignore[operator]
        roundoff = max(self._operand_roundoff(call, kind) for kind in kinds)
        return Conventions(roundoff, may_use_base_2, self.packing(call.name))

    def must_wait(self, call: Call) -> bool:
        """Before the call's tensors can be read."""
        return self._is_tracing or bool(call.named.get("non_blocking"))

    def wait(self) -> None:
        self.vendor.end_step(self.device)  # or each download would replay the step so far
        self.vendor.synchronize(self.device)

    def before(self, call: Call, earlier: Mapping[int, Tensor] | None = None) -> Call:
        """The call on the host. If it has run, `earlier` has what it overwrote, by id."""
        if self.must_wait(call):
            self.wait()
        return copies.download(call, self.device, earlier)

    def after(self, call: Call, before: Call, result: object) -> Recording:
        if self.must_wait(call):
            self.wait()
        # A tracing runtime does `copy_` by its functional form, which reuses the target.
        reused = call.tensors[:1] if self._is_tracing and call.has(Trait.OVERWRITES) else []
        changed = side_effects.changed_input(call, before, call.written + reused)
        side_effect = None if changed is None else f"changed its input {changed}"
        side_effect = side_effect or side_effects.wrong_aliasing(call, before, result)
        return self.of(before, call.outputs(result), side_effect)

    def of(self, before: Call, outputs: Outputs, side_effect: str | None = None) -> Recording:
        """For a caller that has put the operands on the device itself."""
        return Recording(before, copies.on_host(outputs), self.conventions(before), side_effect)

    def record(self, call: Call) -> tuple[Any, Recording]:
        """Runs a call whose operands are on the device."""
        before = self.before(call)
        result = proceed(call)
        return result, self.after(call, before, result)

    def after_function(self, call: Call, before: Call, results: Outputs) -> Recording:
        """`results` are what a kernel gave in place of the call's `Function`."""
        count = len(call.op.results)
        padded = [*results, *[None] * count][:count]
        recording = self.after(call, before, padded[0] if count == 1 else padded)
        if len(results) != count:
            recording.side_effect = f"gives {len(results)} outputs, expected {count}"
        return recording

    def replay(self, before: Call) -> Recording:
        """Runs a call whose operands are on the host."""
        call = copies.upload(before, self.device)
        return self.of(before, call.outputs(proceed(call)))

    def replay_with_side_effects(self, before: Call) -> Recording:
        """In memory of its own, which no other thread or stream of the program writes to."""
        padded = side_effects.Padded(before)
        call = copies.upload(padded.call, self.device, must_copy=True)
        recording = self.after(call, padded.call, proceed(call))
        recording.side_effect = recording.side_effect or padded.damage(call.tensors)
        return recording


class RecordingMode(Watcher):
    """Keeps a recording of each call that computes, and that `is_wanted`."""

    def __init__(self, recorder: Recorder, is_wanted: Callable[[Call], object] = bool) -> None:
        super().__init__()
        self.recorder, self.is_wanted = recorder, is_wanted
        self.recordings: list[Recording] = []

    def handle(self, call: Call) -> Any:
        if not (computes(call.op) and self.is_wanted(call)):
            return proceed(call)
        result, recording = self.recorder.record(call)
        self.keep(recording)
        return result

    def keep(self, recording: Recording) -> None:
        self.recordings.append(recording.kept())
