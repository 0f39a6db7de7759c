"""`fleet` and `dashboard`."""

import argparse
import json
from dataclasses import replace

from greenproof.cli import options
from greenproof.fleet import gate, job, pools, summary
from greenproof.records import history
from greenproof.support.commands import ONE_FOLDER, AddCommand, Arguments, add_out, once, path, word
from greenproof.support.errors import CommandError, require_libraries
from greenproof.support.text import as_lines, counted, note, printable, say


def _pools(arguments: Arguments) -> list[pools.Pool]:
    return pools.load(arguments.pools, " ".join(arguments.targets))


def _plan(arguments: Arguments) -> int:
    fleet = _pools(arguments)
    for pool in fleet:
        try:
            pools.check_files(pool)
        except CommandError as error:
            if pool.required:
                raise CommandError(f"pool {pool.name}: {error}") from None
            note(f"Note: pool {pool.name}: {error}")

    def may_run(pool: pools.Pool) -> bool:
        return pool.is_hosted or arguments.trusted == "true"

    jobs = [each for pool in fleet if may_run(pool) for each in pool.jobs()]
    say(f"jobs={json.dumps(jobs)}")
    timed = [pool.timing_job() for pool in fleet if may_run(pool) and pool.is_timed_by_commit]
    say(f"timed={json.dumps(timed)}")
    say(f"skipped={' '.join(pool.name for pool in fleet if not may_run(pool))}")
    return 0


def _job(arguments: Arguments) -> int:
    pool, timed = pools.find(_pools(arguments), arguments.pool), arguments.timings == "true"
    out, run_id = arguments.out / pool.name, arguments.run_id or ""
    shard, title = arguments.shard, f"Pool {pool.name}"
    if shard and shard.count != pool.shards:
        raise CommandError(f"{pool.name} has {counted(pool.shards, 'shard')}. Correct --shard.")
    shards = [shard] if shard and pool.shards > 1 else pool.parts
    job.run(pool, out, shards, timed=timed, run_id=run_id)
    judged = gate.judge(pool, out, timed=timed, run_id=run_id, shards=shards)
    title += f", shard {shard} alone" * (len(shards) < pool.shards)
    say(as_lines(["", f"{title}: {judged.outcome}", *(f"  {r}" for r in judged.reasons)]))
    return judged.code


def _gate(arguments: Arguments) -> int:
    switches = {"timed": arguments.timings == "true", "trusted": arguments.trusted == "true"}
    fleet = [
        gate.judge(pool, arguments.out / pool.name, **switches, run_id=arguments.run_id or "")
        for pool in _pools(arguments)
    ]
    say(summary.render(fleet))
    if arguments.record:
        for point in (points := gate.points(fleet, arguments.commit)):
            history.keep_reproducers(arguments.record, point, arguments.out / point.pool)
            history.add(arguments.record, replace(point, run_id=arguments.run_id))
        note(f"Recorded {counted(len(points), 'point')} in {arguments.record}.")
    return gate.exit_code(fleet)


def _dashboard(arguments: Arguments) -> int:
    if not (arguments.history or arguments.results):
        raise CommandError("there is nothing to show. Give --history, --results or both.")
    libraries = ["jinja2", "plotly", *(["asv"] if arguments.asv else [])]
    require_libraries("the dashboard", "dashboard", libraries)
    from greenproof.dashboard import site

    sources = site.Sources(arguments.history, arguments.results, arguments.asv, arguments.asv_flag)
    count = site.build(sources, arguments.out)
    say(printable(f"Wrote {arguments.out / 'index.html'}, with {counted(count, 'device')}."))
    return 0


def _add_switch(parser: argparse.ArgumentParser, flag: str, default: str, purpose: str) -> None:
    """It may take a value, as a workflow has one at hand."""
    choices = ("true", "false")
    parser.add_argument(
        flag, nargs="?", const="true", choices=choices, default=default, help=purpose
    )


def _add_fleet(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(metavar="STEP", required=True)
    for name, handler, purpose in (
        ("plan", _plan, "check the pools, and print their jobs as the outputs of a CI step"),
        ("run", _job, "do one pool's job on this machine"),
        ("gate", _gate, "judge all results; exit 0 if a pool passed, and every required one did"),
    ):
        step = steps.add_parser(name, help=purpose, description=purpose, allow_abbrev=False)
        step.set_defaults(handler=handler, parser=step)
        add = step.add_argument
        add(
            "--pools",
            metavar="FILE",
            type=path,
            action=once("Put all pools in one file"),
            default=pools.FILE,
            help=f"default: {pools.FILE}",
        )
        further = "further pools, from greenproof's matrix: 'cpu cuda'"
        add("--targets", action="append", default=[], help=further)
        if name == "run":
            add("pool", metavar="POOL", type=word, help="its results go to DIR/POOL")
            add("--shard", metavar="K/N", type=options.shard, help="default: each in turn")
        else:
            _add_switch(step, "--trusted", "true", "false skips the self-hosted pools")
        if name != "plan":
            _add_switch(step, "--timings", "false", "the pools are also timed")
            purpose = "the CI run's own, so that no earlier run's result counts"
            add("--run-id", metavar="ID", type=word, help=purpose)
            add_out(step, action=ONE_FOLDER if name == "gate" else "store")
        if name == "gate":
            add("--record", metavar="DIR", type=path, help="add each pool's point to this history")
            add("--commit", type=word, help="to record; default: that of greenproof")


def _add_dashboard(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--history",
        metavar="DIR",
        type=path,
        action=ONE_FOLDER,
        help="as `fleet gate --record` fills it",
    )
    add(
        "--results",
        metavar="DIR",
        type=path,
        action=ONE_FOLDER,
        help="a run's folder, or one with several",
    )
    add("--asv", metavar="FILE", type=path, help="an asv.conf.json, to add asv's pages")
    add("--asv-flag", metavar="FLAG", action="append", default=[], help="for `asv publish`")
    add_out(parser, "greenproof-site")


def register(command: AddCommand) -> None:
    examples = "plan", "run cuda-h100 --timings", "gate --record history"
    _add_fleet(command("fleet", _plan, "judge named pools of CI runners", *examples))
    purpose = "build a static site of verdicts, margins and drift"
    sources = "--history history", "--results greenproof-run"
    _add_dashboard(command("dashboard", _dashboard, purpose, *sources))
