"""REPORT.md: the order of its sections, and its method."""

from greenproof.benchmarks.plan import PROCESSES, SOLVE_ROWS
from greenproof.records.timings import NEGLIGIBLE
from greenproof.report import claims, peer, solvers, verdicts
from greenproof.report.plot import Gallery
from greenproof.report.store import Results

_METHOD = f"""\
## Method

- **Terms** such as on-device solver, hybrid solver and R are in [the README](README.md#terms).
- **Verdicts** come from `greenproof run`. [The specification](docs/specification.md) says what is
  required, and [tolerances](docs/tolerances.md) derives each limit.
- **Timings** come from `greenproof bench`: wall time with transfers included, after a warm-up, with
  the device synchronised at both ends. A solve has {SOLVE_ROWS:,} rows and 3 targets. An epoch is
  the device branch's, also on a CPU. A wrong answer of greenfit's gets no timing, and emulated
  devices are never timed.
- **Ratios.** Variants take turns in each of {PROCESSES} processes. A ratio is the median of the
  processes' medians, and its interval is the sign test's, at 95% or more. A solver is called faster
  when the interval excludes 1 and the ratio is more than {NEGLIGIBLE:.0%} from it.
  [Benchmarks](docs/benchmarks.md) has the details."""


def render(results: Results, gallery: Gallery) -> str:
    blocks = [
        "# greenproof report",
        "Written by `greenproof report` from the results folder. Do not edit.",
        *verdicts.matrix_section(results),
        *solvers.section(results, gallery),
        *verdicts.findings_section(results.runs),
        *verdicts.margins_section(results.runs),
        *claims.section(results),
        *peer.section(results),
        *(verdicts.selftest_section(results.selftest) if results.selftest else ()),
        _METHOD,
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
