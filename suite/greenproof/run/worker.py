"""The process that touches the device. It runs checks and reports each step as a line of JSON."""

import faulthandler
import os
import sys
from contextlib import suppress

from greenproof.run.schedule import Brief
from greenproof.support import files
from greenproof.support.channel import Channel
from greenproof.support.errors import CommandError, require_torch_and_pytest
from greenproof.support.settings import Settings


def _run(channel: Channel) -> None:
    import pytest

    from greenproof.conformance import needs
    from greenproof.conformance.marks import FOLDER
    from greenproof.device import environment, under_test
    from greenproof.run.worker_plugin import WorkerPlugin
    from greenproof.subjects.loading import load_subject

    brief = files.convert(Brief, next(channel.requests()))  # which may wait for the first worker
    settings = Settings.from_environment()
    opened = under_test.open_dut(settings)
    load_subject(settings.subject)
    for capability in brief.settled:
        needs.adopt(capability, opened)
    subject, is_a_module, _ = settings.subject.partition(":")
    imported = [*settings.imports, *[subject] * bool(is_a_module)]
    plug_ins = environment.of_plug_ins(imported, opened.vendor) if brief.is_lead else {}
    channel.send(
        "opened",
        device=files.plain(opened.description()),
        environment=environment.describe(opened.vendor) | plug_ins,
        notice=opened.notice,
    )
    arguments = [str(FOLDER), "-c", str(FOLDER / "pytest.ini"), f"--confcutdir={FOLDER}"]
    arguments += ["-p", "no:cacheprovider", "-p", "no:faulthandler", "-p", "no:logging"]
    arguments += ["--capture=no", "--assert=plain"]
    # What the backend prints or warns of is kept with each check, so pytest itself stays silent.
    arguments += ["-p", "no:terminal", "-p", "no:warnings"]
    if (selection := brief.selection) is not None:
        arguments.append(f"-k={selection}")
    code = pytest.main(arguments, plugins=[WorkerPlugin(channel, opened, brief)])
    if code == pytest.ExitCode.USAGE_ERROR and selection is not None:
        raise CommandError(
            f"-k {selection!r} is not an expression. Join parts of ids with and, or and not, and "
            "use no *: -k 'solvers and hybrid'."
        )


def main() -> None:
    faulthandler.enable()
    channel = Channel()
    try:
        require_torch_and_pytest()
        _run(channel)
    except CommandError as error:
        channel.send("refused", message=str(error), code=error.code)
    with suppress(OSError):
        sys.stderr.flush()
    os._exit(0)  # a broken runtime may hang in its own teardown


if __name__ == "__main__":
    main()
