"""MkDocs hooks that bring the files beside docs/ into the manual, so that one link works there and in a checkout."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
BESIDE_DOCS = (
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "configs/*.yaml",
    "examples/*.ipynb",
    "examples/**/*.py",
    "launch/*.sbatch",
)


def on_files(files: Files, config: Any) -> Files:
    for pattern in BESIDE_DOCS:
        for path in sorted(ROOT.glob(pattern)):
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../", "](").replace("](docs/", "](")
