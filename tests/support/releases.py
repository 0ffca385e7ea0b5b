"""What earlier releases stored. tests/fixtures/store_release.py wrote it, and describes its layout."""

import shutil
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = ("3ca17b0", "ae13d9b")
_HOME = "/tmp/dualtrain-fixtures"


def copy_release(release, folder):
    """A copy whose runs look for their data within it. Its recipes work once it is the current directory."""
    copy = shutil.copytree(FIXTURES / release, Path(folder) / release)
    for path in (*copy.rglob("run.json"), *copy.rglob("recipe.yaml")):
        path.write_text(path.read_text().replace(f"{_HOME}/{release}", str(copy)))
    return copy
