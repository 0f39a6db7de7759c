"""`advise`."""

import argparse
import json
import math
from contextlib import suppress

from greenproof.advise import findings
from greenproof.support.commands import AddCommand, Arguments, add_device, path, whole_number
from greenproof.support.errors import CommandError, Exit, require_torch
from greenproof.support.settings import Settings
from greenproof.support.text import note, say

_TARGETS = 3


def _count(text: str) -> int:
    if not (value := whole_number(text)):
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return value


def _ridge(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (value := float(text)) <= 1e12:
            return math.fabs(value)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1e12")


def _advise(arguments: Arguments) -> int:
    given = {name for name in ("phi", "y", "rows", "anchors") if getattr(arguments, name)}
    if given not in ({"phi", "y"}, {"rows", "anchors"}) or (arguments.phi and arguments.targets):
        raise CommandError("give either --phi and --y, or --rows and --anchors.")
    require_torch()
    from greenproof.advise import inputs, trial
    from greenproof.device.under_test import open_dut

    arrays = arguments.phi and inputs.as_matrices(
        inputs.mapped("--phi", arguments.phi), inputs.mapped("--y", arguments.y)
    )
    dut = open_dut(Settings(device=arguments.device, imports=tuple(arguments.imports)))
    if dut.notice:
        note(f"Note: {dut.notice}.")
    if arrays:
        found = trial.of_files(dut, arrays[0], arrays[1], arguments.l2)
    else:
        sizes = arguments.rows, arguments.anchors, arguments.targets or _TARGETS
        found = trial.of_sizes(dut, *sizes, arguments.l2)
    say(json.dumps(findings.as_json(found), indent=1) if arguments.json else findings.render(found))
    return 0 if findings.recommendation(found).solver else Exit.NOT_CONFORMANT


def register(command: AddCommand) -> None:
    examples = "--phi phi.npy --y y.npy --l2 1e-5", "--device cuda --rows 20000 --anchors 384"
    parser = command("advise", _advise, "say which solver suits a problem of yours", *examples)
    add_device(parser)
    add = parser.add_argument
    add("--phi", metavar="FILE", type=path, help="the features, [rows, anchors], as .npy or .pt")
    add("--y", metavar="FILE", type=path, help="the targets, [rows] or [rows, targets]")
    add("--rows", metavar="N", type=_count, help="without files: draw a problem of this size")
    add("--anchors", metavar="R", type=_count)
    add("--targets", metavar="T", type=_count, help=f"default: {_TARGETS}")
    add("--l2", type=_ridge, default=1e-3, help="the ridge, as in greenfit.solve; default: 1e-3")
    add("--json", action="store_true", help="print the same findings as JSON")
