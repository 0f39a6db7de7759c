"""Whether the checks of two sittings, or of two shards, may make one run."""

from collections.abc import Iterator, Mapping

from greenproof.records import waivers
from greenproof.records.runs import Run
from greenproof.support.text import flattened

# Like boards may sit in unlike hosts, and the host only computes the oracles.
_OF_THE_HOST = ("cpu", "threads", "python", "system", "visible_cards")
_MERELY_COUNTED = ("cores",)


def _conditions(run: Run) -> dict[str, object]:
    device, driver = run.device, {**run.device.facts, "driver": run.device.facts.get("driver")}
    software = {key: value for key, value in run.environment.items() if key not in _OF_THE_HOST}
    return {
        "greenproof's code": run.suite.code,
        "the specification": run.specification,
        "the device": f"{device.name} [{device.target}]",
        "the device's evidence": device.evidence,
        "the device's branch": device.backend,
        **{f"the device's {k}": v for k, v in driver.items() if k not in _MERELY_COUNTED},
        **flattened(software),
        "--suite": run.covers,
        "--subject": run.subject,
        "--profile": run.profile,
        "--seed": run.seed,
        "--import": run.imports,
        "-k": run.selection,
        "--require-digests": run.require_digests,
        "--waivers": waivers.digest([use.waiver for use in run.waivers]),
    }


def between(before: Mapping[str, object], now: Mapping[str, object]) -> Iterator[str]:
    for name in dict.fromkeys([*before, *now]):
        if before.get(name) != now.get(name):
            was, found = (each.get(name) for each in (before, now))
            yield f"{name} is {_shown(found)}, and was {_shown(was)}"


def _shown(value: object) -> str:
    return "absent" if value is None or value in ("", []) else f"{value!s:.80}"


def differences(before: Run, now: Run) -> list[str]:
    return [*between(_conditions(before), _conditions(now))]
