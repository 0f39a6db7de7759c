"""`pack`, `verify` and `manifest`."""

from greenproof import submission
from greenproof.records import (
    manifest,
    run_folder,
    shadow_results,
    specification,
    strays,
)
from greenproof.submission import page
from greenproof.support import files
from greenproof.support.commands import AddCommand, Arguments, path
from greenproof.support.errors import CommandError, require_torch_and_pytest
from greenproof.support.settings import SUITES
from greenproof.support.text import listed, note, printable, say

_VERIFY_EXIT_CODES = """

exit codes:
  0 complete and conformant   1 edited, damaged or not conformant   2 unreadable"""


def _pack(arguments: Arguments) -> int:
    found = submission.pack(arguments.folder, arguments.out)
    say(printable(f"Wrote {arguments.out}. This is what `greenproof verify` finds in it:") + "\n")
    say(found.render())
    further = run_folder.further_suites(arguments.folder).values()
    for folder in dict.fromkeys([*further, *strays.found_in(arguments.folder)]):
        note(f"Note: an archive holds one suite, so {folder} is not in it. Pack that too.")
    if (peer := arguments.folder / "peer.json").exists():
        note(f"Note: {peer} is not in it, nor any failure there. `greenproof show` lists those.")
    if (arguments.folder / run_folder.RUN).exists() and shadow_results.results(arguments.folder):
        note("Note: the shadow's result is not in it. That needs a folder of its own to be packed.")
    return found.code if found.objections else 0


def _verify(arguments: Arguments) -> int:
    if arguments.html and arguments.html.suffix.lower() not in (".html", ".htm"):
        raise CommandError(f"--html would overwrite {arguments.html}. End the name in .html.")
    if arguments.html and arguments.html.is_file():
        earlier = files.read_bytes(arguments.html)
        if earlier and f"<footer>{page.FOOTER}".encode() not in earlier:
            raise CommandError(f"{arguments.html} is not a page of greenproof's. Give a new name.")
    found = submission.verify(arguments.file)
    say(found.render())
    if arguments.html and found.objections:
        say("No report was written, as it would restate what was rejected.")
    elif arguments.html:
        files.write_atomically(arguments.html, found.page())
        say(printable(f"Wrote {arguments.html}."))
    return found.code


def _manifest(arguments: Arguments) -> int:
    require_torch_and_pytest()
    from greenproof.conformance import survey

    version = specification.VERSION
    # All first, or a failure would leave manifests of two revisions.
    for suite, found in {suite: survey.current(suite) for suite in SUITES}.items():
        if arguments.write:
            files.write_atomically(manifest.path_of(version, suite), files.to_json(found))
        elif changed := survey.differences(manifest.load(version, suite), found):
            raise CommandError(
                f"{listed(f'these differ from manifest {version}', changed)}. If {version} is "
                "released, raise specification.VERSION. Then run `greenproof manifest --write`.",
                1,
            )
        say(f"Manifest {version} lists the {len(found.checks)} {suite} checks and their limits.")
    return 0


def register(command: AddCommand) -> None:
    purpose = "make a result's folder into one archive for others to check"
    pack = command("pack", _pack, purpose, "greenproof-run --out submission.zip")
    pack.epilog = (
        f"{pack.epilog}\n\nIt exits with 0 whatever the verdict, and 1 for a damaged result."
    )
    add = pack.add_argument
    add(
        "folder",
        metavar="RUN_DIR",
        type=path,
        help="the --out folder of run and bench, or of shadow",
    )
    add("--out", metavar="FILE", type=path, required=True, help="the ZIP file to write")

    purpose = "check a submission, with no device; only its kept calls need torch"
    verify = command("verify", _verify, purpose, "acme.zip", "acme.zip --html acme.html")
    verify.epilog = f"{verify.epilog}{_VERIFY_EXIT_CODES}"
    verify.add_argument("file", metavar="FILE", type=path, help="written by pack")
    verify.add_argument("--html", metavar="FILE", type=path, help="also write it as an HTML page")

    purpose = "check or write the specification's list of checks"
    add = command("manifest", _manifest, purpose, "", "--write").add_argument
    add("--write", action="store_true", help="for maintainers; never for a released version")
