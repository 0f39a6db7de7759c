"""Finds the op behind a check that failed, by repeating the check while its ops are watched."""

from contextlib import suppress

import pytest
import torch

from greenproof.conformance.expect import Expect, Miss
from greenproof.diagnose import missing
from greenproof.diagnose.missing import Missing, Raised
from greenproof.diagnose.search import search
from greenproof.sweeps import transport

_OPS_TO_FIND_A_CAUSE = 600


def _repeat(item: pytest.Function) -> None:
    fixtures = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    with suppress(Miss):
        item.function(**fixtures | {"expect": Expect()})


def for_a_miss(item: pytest.Function, expect: Expect, device: torch.device) -> None:
    """Of a component or a fit. Finding no faulty op points at the subject."""
    with suppress(Exception):  # the failure stands, whatever becomes of its explanation
        seen = search(lambda: _repeat(item), device, _OPS_TO_FIND_A_CAUSE)
        if seen.closest and not seen.closest.measurement.within:
            expect.blame(seen.closest)
            expect.relative = seen.closest.measurement.relative  # the op's, and not its effect's


def for_an_error(item: pytest.Function, error: Exception, device: torch.device) -> Raised | None:
    if isinstance(error, Raised):
        return error
    # A plain RuntimeError may be a check's own, which quotes a refusal.
    if type(error) is not RuntimeError and missing.is_refusal(error) and missing.names_an_op(error):
        return Missing(error)
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or not transport.is_alive(device):
        return None
    return missing.traced(error, lambda: _repeat(item))
