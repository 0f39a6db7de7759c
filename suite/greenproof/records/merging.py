"""Makes the shards of a run into the result that one run would have given."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from greenproof.records import (
    attempts,
    audit,
    conditions,
    receipt,
    run_folder,
    runs,
    specification,
    waivers,
)
from greenproof.records.runs import Run, SettledNeed, Shard
from greenproof.support.errors import CommandError
from greenproof.support.text import listed


def read_shard(folder: Path) -> Run:
    """A result that a later attempt set out to replace does not count as finished."""
    run = audit.read_run(folder / run_folder.RUN)
    if attempts.any_is_later(folder, run) or receipt.is_stale(folder / run_folder.RUN):
        return replace(run, stopped=run.stopped or "a later attempt at it did not finish")
    return run


def _shard(name: object, run: Run) -> Shard:
    if not run.shard:
        raise CommandError(f"{name} is no shard. Name the --out folders of `run --shard K/N`.")
    return run.shard


def _require_one_run(shards: Mapping[Any, Run]) -> None:
    (first_name, first), seen = next(iter(shards.items())), dict[int, object]()
    for name, run in shards.items():
        shard, changes = _shard(name, run), conditions.differences(first, run)
        if shard.count != (count := _shard(first_name, first).count):
            changes.append(f"the number of shards is {shard.count}, and was {count}")
        if changes:
            raise CommandError(
                f"{name} is not of the same run as {first_name}: {'; '.join(changes[:4])}. "
                "Repeat the one that is out of date."
            )
        if (other := seen.setdefault(shard.number, name)) != name:
            raise CommandError(f"{other} and {name} are both shard {shard}. Name only one.")
    counts = Counter(check.id for run in shards.values() for check in run.checks)
    if twice := [name for name, count in counts.items() if count > 1]:
        raise CommandError(f"{listed('these are in two shards', twice)}. Repeat the run.")


def _capabilities(shards: list[Run]) -> list[SettledNeed]:
    found: dict[str, SettledNeed] = {}
    for run in shards:
        for need in run.capabilities:
            if (first := found.setdefault(need.name, need)).outcome != need.outcome:
                raise CommandError(
                    f"the shards' devices differ: {need.name} is {first.outcome!r} in one, and "
                    f"{need.outcome!r} in shard {run.shard}. Run all on like devices."
                )
            found[need.name] = runs.worse_probe(first, need)
    return [*found.values()]


def _gaps(shards: list[Run], count: int) -> Iterator[str]:
    present = {run.shard.number for run in shards if run.shard}
    if absent := [str(number) for number in range(1, count + 1) if number not in present]:
        yield listed(f"shards missing, of {count}", absent, 10)
    yield from (f"in shard {run.shard}, {run.stopped}" for run in shards if run.stopped)


def _observed(shards: list[Run]) -> dict[str, Any]:
    observed: dict[str, Any] = {}
    for run in shards:
        runs.add_observed(observed, run.observed)
    if "soak_checks" in observed:
        observed["soak_checks"] = sum(run.observed.get("soak_checks", 0) for run in shards)
    return observed


def merged(named: Mapping[Any, Run]) -> Run:
    """The keys name the shards in a refusal. With one missing, the result is incomplete."""
    _require_one_run(named)
    shards = sorted(named.values(), key=lambda run: run.shard.number if run.shard else 0)
    first, count = shards[0], _shard(None, shards[0]).count
    listed_checks = runs.manifest_of(first).of_profile(first.profile)
    places = {name: place for place, name in enumerate(listed_checks)}
    checks = sorted(
        (c for run in shards for c in runs.with_cards(run.checks, run.card, first.card)),
        key=lambda c: (specification.requirement(c.requirement).layer, places.get(c.id, 0)),
    )
    done, fingerprints = {check.id for check in checks}, (run.suite.limits for run in shards)
    objections = [f"in shard {r.shard}, {each}" for r in shards for each in r.objections or ()]
    run = replace(
        first,
        shard=None,
        merged_shards=count,
        merged_from=min(run.start for run in shards),
        merged_until=max(run.date for run in shards),
        resumed_from=min(filter(None, (run.resumed_from for run in shards)), default=None),
        suite=replace(first.suite, limits=next(filter(None, fingerprints), None)),
        date=min(run.date for run in shards),  # it is as old as its oldest part
        seconds=round(sum(run.seconds for run in shards), 1),
        stopped="; ".join(_gaps(shards, count)) or None,
        capabilities=_capabilities(shards),
        observed=_observed(shards),
        not_run=[name for name in listed_checks if name not in done],
        objections=objections or None,
        checks=checks,
    )
    run = replace(run, missing_ops=runs.missing_ops(run))
    run = waivers.apply([use.waiver for use in first.waivers], run)
    return audit.judged(replace(run, verdict=runs.verdict(run)))
