"""A run as one archive that another party can check, with no device and no torch."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from greenproof.submission.verification import Verification


def accepted(path: Path) -> "Verification":
    """A submission's `run` and `timings`, or a CommandError with verify's reasons and exit code."""
    # Imported late, since waivers need the manifest from this package, and verifying needs them.
    from greenproof.submission import verification

    found = verification.verify(path)
    if found.reasons:
        raise verification.refusal(path, found.reasons)
    return found
