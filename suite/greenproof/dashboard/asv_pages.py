"""asv's own pages, with their scripts beside them, so that they need no network."""

import json
import re
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path

from greenproof.dashboard import asv_results
from greenproof.support import files, processes
from greenproof.support.errors import CommandError
from greenproof.support.text import note, printable

_PACKAGES = (
    *("jquery@3.3.1", "flot@0.8.3", "flot-orderbars@1.0.0"),
    *("stupid-table-plugin@1.1.3", "blueimp-md5@2.19.0", "bootstrap@3.1.1"),
)
# What asv 0.6 would fetch, and where those packages have it.
_FILES = {
    "jquery-3.3.1.min.js": "jquery/dist/jquery.min.js",
    "jquery.flot.min.js": "flot/jquery.flot.js",
    "jquery.flot.time.min.js": "flot/jquery.flot.time.js",
    "jquery.flot.selection.min.js": "flot/jquery.flot.selection.js",
    "jquery.flot.categories.min.js": "flot/jquery.flot.categories.js",
    "jquery.flot.orderBars.js": "flot-orderbars/js/jquery.flot.orderBars.js",
    "stupidtable.min.js": "stupid-table-plugin/stupidtable.min.js",
    "md5.min.js": "blueimp-md5/js/md5.min.js",
    "bootstrap.min.js": "bootstrap/dist/js/bootstrap.min.js",
    "bootstrap.min.css": "bootstrap/dist/css/bootstrap.min.css",
}
_REMOTE = re.compile(r'(src|href)="https://[^"]*/([^"/]+)" integrity="[^"]*" crossorigin="[^"]*"')
_OUR_ADDITIONS = """\
<meta name="viewport" content="width=1000">
<script src="../asv-defaults.js"></script>
</head>"""


def _fetch_scripts(scratch: Path, out: Path) -> None:
    options = "--ignore-scripts", "--no-package-lock", "--legacy-peer-deps", "--no-audit"
    command = [shutil.which("npm") or "npm", "install", "--prefix", str(scratch), *options]
    if (done := processes.run([*command, *_PACKAGES], timeout=300, folder=scratch)).code:
        raise CommandError(f"npm failed ({done.last_error}).")
    for name, place in _FILES.items():
        files.write_atomically(out / "lib" / name, (scratch / "node_modules" / place).read_bytes())
    for font in (scratch / "node_modules/bootstrap/dist/fonts").iterdir():
        files.write_atomically(out / "fonts" / font.name, font.read_bytes())


def fill_gaps(graphs: Path) -> None:
    """A page asks every series for its benchmark, even one that never measured it."""
    names = [path.name for path in graphs.glob("summary/*.json")]
    for series in {path.parent for path in graphs.rglob("*.json")}:
        for name in names:
            if not (series / name).exists():
                files.write_atomically(series / name, "[]")


def _level(value: float | list[float | None] | None) -> float | None:
    values = [each for each in (value if isinstance(value, list) else [value]) if each and each > 0]
    return statistics.geometric_mean(values) if values else None


def separate_tiles(graphs: Path) -> None:
    """asv's tile joins all machines in one line. Each series gets its own, and null parts them."""
    for tile in graphs.glob("summary/*.json"):
        line: list[object] = []
        for series in sorted(set(graphs.rglob(tile.name)) - {tile}):
            levels = [[commit, _level(value)] for commit, value in json.loads(series.read_bytes())]
            line += [*(each for each in levels if each[1]), None]
        files.write_atomically(tile, json.dumps(line))


def _adapt(scratch: Path, out: Path) -> None:
    separate_tiles(out / "graphs")
    fill_gaps(out / "graphs")
    page = (out / "index.html").read_text("utf-8").replace("</head>", _OUR_ADDITIONS)
    try:
        _fetch_scripts(scratch, out)
        page = _REMOTE.sub(lambda m: f'{m[1]}="lib/{m[2]}"' if m[2] in _FILES else m[0], page)
    except CommandError as error:
        note(f"Note: asv's pages will need a network, as npm must fetch their scripts: {error}")
    files.write_atomically(out / "index.html", page)


def publish(configuration: Path, out: Path, flags: Sequence[str] = ()) -> bool:
    """False if asv has no results."""
    settings, beside = asv_results.read_json(configuration), configuration.resolve().parent
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        results = beside / settings.get("results_dir", "results")
        if not asv_results.copy(results, scratch / "results"):
            note(printable(f"Note: {results} holds no results, so the site has no asv pages."))
            return False
        settings |= {
            "repo": str(beside / settings.get("repo", ".")),
            "project_url": "../index.html",
            "results_dir": "results",
        }
        (scratch / "asv.conf.json").write_text(json.dumps(settings))
        # asv empties that folder, so no flag may name another.
        command = processes.python("asv", "publish", "--no-pull", *flags, f"--html-dir={out}")
        if (done := processes.run(command, timeout=1800, folder=scratch)).code:
            said = done.last_error or done.text.rpartition("\n")[2]
            raise CommandError(
                f"asv failed ({said}). It needs a git clone with the whole history; or omit --asv."
            )
        _adapt(scratch, out)
    return True
