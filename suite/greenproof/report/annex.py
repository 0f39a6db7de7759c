"""The files that REPORT.md links to: its plots, and its pages of detail."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from greenproof.report import plot
from greenproof.support.text import checksum_of, slug

NOTICE = "<!-- Written by greenproof report from the results folder. Do not edit. -->"


@dataclass
class Annex:
    report: str  # its file's name
    files: dict[str, str] = field(default_factory=dict)  # by their path from the report

    @property
    def folders(self) -> tuple[str, str]:
        name = slug(self.report.removesuffix(".md"))
        if f"{name}.md" != self.report.lower():  # or acme_x.md would get the pages of acme-x.md
            name += f"-{checksum_of(self.report)}"
        return f"{name}-plots", f"{name}-details"

    def plot(self, name: str, chart: plot.Chart) -> str:
        """The Markdown that shows it, or nothing if it has no point."""
        if not (drawing := plot.svg(chart)):
            return ""
        names = (f"{self.folders[0]}/{slug(name)}{f'-{n}' * (n > 1)}.svg" for n in count(1))
        free = next(each for each in names if each not in self.files)
        self.files[free] = drawing
        return f"![{chart.title}]({free})"

    def page(self, name: str, title: str, blocks: Iterable[str]) -> str:
        """The Markdown that links to it, or nothing if it is empty."""
        if not (body := list(filter(None, blocks))):
            return ""
        self.files[path := f"{self.folders[1]}/{name}.md"] = (
            "\n\n".join([NOTICE, f"# {title}", *body]) + "\n"
        )
        return f"[{title}]({path})"
