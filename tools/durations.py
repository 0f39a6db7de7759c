"""Writes the table by which `--shard` divides a run: python tools/durations.py RUN_DIR...

A check gets the mean of its times in these runs. Suites and profiles with no run stay as they are.
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

from greenproof.records import runs
from greenproof.run.sharding import DURATIONS, Durations, Times
from greenproof.support import files

LISTED_FROM = 0.3  # seconds


def summary(suite: str, profile: str, seconds: dict[str, list[float]]) -> Times:
    means = {name: statistics.mean(each) for name, each in sorted(seconds.items())}
    slow = {name: round(each, 1) for name, each in means.items() if each >= LISTED_FROM}
    usual = statistics.mean([each for each in means.values() if each < LISTED_FROM] or [1])
    return Times(suite, profile, round(usual, 3), slow)


def main(folders: list[str]) -> None:
    seconds: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in (runs.parse_run(Path(folder, "run.json")) for folder in folders):
        for check in run.checks:
            if check.status != "unsupported" and check.seconds is not None:
                seconds[run.covers, run.profile][check.id].append(check.seconds)
    table = {(t.suite, t.profile): t for t in files.read_record(Durations, DURATIONS, 1).times}
    table |= {key: summary(*key, each) for key, each in seconds.items()}
    times = [table[key] for key in sorted(table)]
    files.write_atomically(DURATIONS, files.to_json(Durations(times=times)))


if __name__ == "__main__":
    main(sys.argv[1:])
