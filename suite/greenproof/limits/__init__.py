"""How far a correct result may be from the exact one. docs/tolerances.md derives every limit.

An op's limit comes from running error analysis: its formula runs in float64 on `Ball`s, which carry
a value and a bound on its error. `workload` has the limits of the core's kernel, solvers and fits.
Nothing here knows a device.
"""

from greenproof.limits import formulas  # noqa: F401 (which fill the registry)
