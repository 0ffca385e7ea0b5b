from dualtrain.recipe.reference import MARKER, with_reference
from tests.support.layouts import ROOT


def test_the_reference_page_is_current():
    page = (ROOT / "docs/recipe.md").read_text(encoding="utf-8")
    assert page == with_reference(page), "run `make docs`"


def test_the_reference_replaces_only_what_follows_the_marker():
    page = with_reference(f"Kept.\n{MARKER}\nStale.\n")
    assert page.startswith("Kept.\n")
    assert "Stale" not in page
    for row in ("| `path` | required |", "| `validation.fold` | `0` |", "| `image_size` | [chosen]"):
        assert row in page
