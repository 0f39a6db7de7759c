"""REPORT.md: the order of its sections, its method, and its pages of detail."""

from itertools import chain

from greenproof.benchmarks.plan import PROCESSES, SOLVE_ROWS
from greenproof.records import provenance
from greenproof.records.timings import NEGLIGIBLE
from greenproof.report import answers, claims, peer, sensitivity, timings, verdicts
from greenproof.report.annex import NOTICE, Annex
from greenproof.report.store import Results

_METHOD = f"""\
## Method

- **Verdicts** come from `greenproof run`. [The specification](docs/specification.md) says what is
  required, and [tolerances](docs/tolerances.md) derives each limit.
- **Timings** come from `greenproof bench`: wall time with transfers included, after a warm-up, with
  the device synchronised at both ends. A solve has {SOLVE_ROWS:,} rows and 3 targets. A fit is
  the device branch's, also on a CPU. A wrong answer of greenfit's gets no timing, and emulated
  devices are never timed.
- **Ratios.** Variants take turns in each of {PROCESSES} processes, and in further ones until the
  interval is within ±{NEGLIGIBLE:.0%} or the time is up. A ratio is the median of the processes'
  medians, and its interval is the sign test's, at 95% or more. A solver leads when the ratio
  is more than {NEGLIGIBLE:.0%} from 1, and all of its interval more than 1%.
  [Benchmarks](docs/benchmarks.md) has the details."""


def _details(results: Results, annex: Annex) -> str:
    runs = chain(
        verdicts.runs_section(results),
        verdicts.findings_section(results.runs),
        verdicts.margins_section(results.runs),
    )
    selftest = verdicts.selftest_section(results.selftest) if results.selftest else ()
    links = [
        annex.page("runs", "Each run, with its failures and margins", runs),
        annex.page("timings", "Every timing", timings.section(results)),
        annex.page(
            "igl", "greenfit and igl", chain(claims.section(results), peer.section(results))
        ),
        annex.page("selftest", "What the suite catches", selftest),
    ]
    return "\n".join(f"- {link}" for link in links if link)


def _of_other_code(results: Results) -> str:
    """Limits change within a version too, so a result may not be what this code would find."""
    code = provenance.code_digest()
    count = sum(run.suite.code not in (None, code) for run in results.runs)
    words = (
        f"**Runs by another revision of greenproof than wrote this report: {count} of "
        f"{len(results.runs)}.** The other figures may be as old. Their pages name the commits."
    )
    return words if count else ""


def render(results: Results, annex: Annex) -> str:
    blocks = [
        f"{NOTICE}\n# greenproof report",
        _of_other_code(results),
        *answers.section(results),
        *verdicts.verdicts_section(results),
        *answers.plots_section(results, annex),
        *(sensitivity.section(results.sensitivity, annex) if results.sensitivity else ()),
        "## Details",
        _details(results, annex),
        _METHOD,
    ]
    return "\n\n".join(filter(None, blocks)) + "\n"
