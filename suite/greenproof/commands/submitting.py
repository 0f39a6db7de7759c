"""`pack`, `verify` and `manifest`."""

from greenproof import files, specification
from greenproof.commands.options import AddCommand, Arguments, path
from greenproof.errors import CommandError, require_torch
from greenproof.submission import audit, contents, manifest, page, verification
from greenproof.text import printable, say

_VERIFY_EXIT_CODES = """

exit codes:
  0 complete and conformant   1 edited, damaged or not conformant   2 unreadable"""


def _pack(arguments: Arguments) -> int:
    contents.pack(arguments.folder, arguments.out)
    say(printable(f"Wrote {arguments.out}. This is what `greenproof verify` finds in it:") + "\n")
    say(verification.verify(arguments.out).render())
    return 0


def _verify(arguments: Arguments) -> int:
    if arguments.html and arguments.html.suffix.lower() not in (".html", ".htm"):
        raise CommandError(f"--html would overwrite {arguments.html}. End the name in .html.")
    found = verification.verify(arguments.file)
    say(found.render())
    if arguments.html and not found.objections:
        files.write_atomically(arguments.html, page.render(found.run, found.timings is not None))
        say(printable(f"Wrote {arguments.html}."))
    return found.code


def _manifest(arguments: Arguments) -> int:
    require_torch()
    from greenproof.submission import survey

    version, found = specification.VERSION, survey.current()
    stored = manifest.path_of(version)
    if arguments.replace or (arguments.write and not stored.exists()):
        files.write_atomically(stored, files.to_json(found))
        say(f"Wrote {stored}, with {len(found.checks)} checks.")
    elif not stored.exists():
        raise CommandError(f"{version} has no manifest. Run `greenproof manifest --write`.", 1)
    elif changed := survey.differences(manifest.load(version), found):
        raise CommandError(
            f"{audit.listed(f'the checks have parted from manifest {version}', changed)}. Raise "
            "specification.VERSION and run `greenproof manifest --write`; or, while that version "
            "is unreleased, `greenproof manifest --replace`.",
            1,
        )
    else:
        say(f"The {len(found.checks)} checks are those of manifest {version}.")
    return 0


def register(command: AddCommand) -> None:
    purpose = "make a run's folder into one archive for others to check"
    add = command("pack", _pack, purpose, "greenproof-run --out submission.zip").add_argument
    add("folder", metavar="RUN_DIR", type=path, help="the --out folder of run, and of bench")
    add("--out", metavar="FILE", type=path, required=True, help="the ZIP file to write")

    purpose = "check a submission, with no device and no torch"
    verify = command("verify", _verify, purpose, "acme.zip", "acme.zip --html acme.html")
    verify.epilog = f"{verify.epilog}{_VERIFY_EXIT_CODES}"
    verify.add_argument("file", metavar="FILE", type=path, help="written by pack")
    verify.add_argument("--html", metavar="FILE", type=path, help="also write its report afresh")

    purpose = "check or write the specification's list of checks"
    group = command("manifest", _manifest, purpose, "", "--write").add_mutually_exclusive_group()
    group.add_argument("--write", action="store_true", help="if this version has none yet")
    group.add_argument("--replace", action="store_true", help="only before the version's release")
