"""What a device made of one call. It is all that the judge sees."""

from dataclasses import dataclass, field

import torch

from greenproof.capture.call import Call
from greenproof.limits.arithmetic import Conventions
from greenproof.limits.schema import Outputs


@dataclass(slots=True)
class Recording:
    """Every tensor is on the host. `storage` saves and loads one."""

    call: Call  # of an op or a `Function`, as it was before it ran
    outputs: Outputs
    conventions: Conventions = field(default_factory=Conventions)
    side_effect: str | None = None  # that no call may have, such as "changed its input 0"
    # Only of one that is judged later. To set torch's default changes it for every thread.
    default_dtype: torch.dtype | None = None

    def kept(self) -> "Recording":
        """With outputs of its own: where the host is the device, the program may change them."""
        outputs = [y if y is None else y.clone() for y in self.outputs]
        default_dtype = self.default_dtype or torch.get_default_dtype()
        return Recording(self.call, outputs, self.conventions, self.side_effect, default_dtype)
