"""This machine's source files, by the package that installed them."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from benchmarks.prediction.folds import Row

LANGUAGES = {
    **dict.fromkeys((".c", ".h", ".cc", ".cpp", ".hpp", ".tcc", ".cuh"), "c"),
    **dict.fromkeys((".js", ".mjs", ".ts"), "javascript"),
    **dict.fromkeys((".pm", ".pl"), "perl"),
    **{".py": "python", ".sh": "shell", ".go": "go", ".rs": "rust", ".java": "java"},
}
FILES_PER_PACKAGE = 12
CHARACTERS = 5000
LEGAL = re.compile(r"licen[cs]e|warrant|redistribut|permission is hereby", re.IGNORECASE)


def source_rows() -> list[Row]:
    """The starts of files that speak of a licence, as a log in which each package is a tenant."""
    by_package: defaultdict[str, set[Path]] = defaultdict(set)
    for package, path in (*_debian_files(), *_python_files()):
        if path.suffix in LANGUAGES:
            # libfoo-dev, libfoo2 and python3-foo are one project, and must not stand on both sides of a split.
            by_package[re.split(r"[-_.:\d]", re.sub(r"^(lib|python3-)", "", package.lower()))[0] or package].add(path)
    rows, seen = [], set()
    for package, paths in sorted(by_package.items()):
        shuffled, taken = random.Random(package).sample(sorted(paths), len(paths)), 0
        for path in shuffled[: 8 * FILES_PER_PACKAGE]:
            text = _start(path)
            if taken < FILES_PER_PACKAGE and len(text) > CHARACTERS / 2 and LEGAL.search(text) and text not in seen:
                rows.append({"tenant": package, "prompt": text, "language": LANGUAGES[path.suffix]})
                seen.add(text)
                taken += 1
    return rows


def _start(path: Path) -> str:
    try:
        with path.open(encoding="utf-8", errors="replace") as file:
            return file.read(CHARACTERS)
    except OSError:
        return ""


def _debian_files() -> Iterator[tuple[str, Path]]:
    for listing in Path("/var/lib/dpkg/info").glob("*.list"):
        yield from ((listing.stem, Path(line)) for line in listing.read_text(errors="replace").splitlines())


def _python_files() -> Iterator[tuple[str, Path]]:
    for distribution in metadata.distributions():
        name = distribution.name
        yield from ((name, Path(str(file.locate()))) for file in distribution.files or () if file.suffix in LANGUAGES)
