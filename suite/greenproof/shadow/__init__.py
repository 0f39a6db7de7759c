"""Judges the ops of any program as it runs, against float64.

    with Shadow("cuda") as seen:
        model(batch).sum().backward()
    print(seen)
    seen.check()

docs/shadow.md is the manual.
"""

from greenproof.limits.registry import NoLimit
from greenproof.shadow.formulas import formula
from greenproof.shadow.session import Shadow

__all__ = ["NoLimit", "Shadow", "formula"]
