"""Options that several commands share, and whose values are or name records."""

import argparse
from contextlib import suppress

from greenproof.records import kept_calls
from greenproof.records.runs import MOST_SHARDS, Shard
from greenproof.support.commands import path

_MOST_MEGABYTES = 200  # which a submission can hold


def shard(text: str) -> Shard:
    with suppress(ValueError):
        number, count = map(int, text.split("/"))
        return Shard(number, count)
    raise argparse.ArgumentTypeError(
        f"{text!r:.40} is not K/N, with K from 1 to N and N up to {MOST_SHARDS}, as in 2/4"
    )


def _megabytes(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) <= _MOST_MEGABYTES:
            return value
    raise argparse.ArgumentTypeError(f"{text!r:.40} is not a size of up to {_MOST_MEGABYTES} MB")


def add_keep_calls(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument(
        "--keep-calls",
        metavar="MB",
        type=_megabytes,
        nargs="?",
        const=float(kept_calls.MEGABYTES),
        default=0,
        help=f"{purpose}; about {kept_calls.MEGABYTES} MB by default",
    )


def add_baseline(parser: argparse.ArgumentParser) -> None:
    purpose = "exit 0 if nothing is worse than in this earlier run, whatever the verdict"
    parser.add_argument("--baseline", metavar="RUN_DIR", type=path, help=purpose)
