"""`doctor` and `ops`."""

import json

from greenproof.device import doctor
from greenproof.support import files
from greenproof.support.commands import AddCommand, Arguments, add_imports
from greenproof.support.errors import Exit, require_model_libraries, require_torch_and_pytest
from greenproof.support.settings import SUITES
from greenproof.support.text import aligned, counted, say

_LISTED = [suite for suite in SUITES if suite != "compiled"]  # whose ops are the compiler's choice


def _doctor(arguments: Arguments) -> int:
    examination = doctor.examine(arguments.imports)
    say(json.dumps(examination, indent=1) if arguments.json else doctor.render(examination))
    return Exit.UNAVAILABLE if examination["problems"] else 0


def _ops(arguments: Arguments) -> int:
    require_torch_and_pytest()
    suites = _LISTED if arguments.suite == "all" else (arguments.suite,)
    if "models" in suites:
        require_model_libraries()
    from greenproof.conformance import inventory

    needed = {suite: inventory.of(suite) for suite in suites}
    if arguments.json:
        lists = {suite: list(map(files.plain, ops)) for suite, ops in needed.items()}
        say(json.dumps({"schema": 1, "suites": lists}, indent=1))
        return 0
    for suite, ops in needed.items():
        rows = [
            [o.name, "" if o.required else "optional", ",".join(o.types), o.schema] for o in ops
        ]
        count = counted(len({op.name for op in ops}), "op")
        say(f"The {suite} suite runs {count}, in {counted(len(ops), 'overload')}:")
        say("\n".join(f"  {line}" for line in aligned(rows)))
    return 0


def register(command: AddCommand) -> None:
    examine = command("doctor", _doctor, "explain which devices work, and why not", "--json")
    add_imports(examine)
    examine.add_argument("--json", action="store_true", help="print the same findings as JSON")
    add = command("ops", _ops, "list the ops that a suite needs", "", "--suite models").add_argument
    add("--suite", choices=[*_LISTED, "all"], default="core", help="default: core")
    add("--json", action="store_true", help="print the same list as JSON")
