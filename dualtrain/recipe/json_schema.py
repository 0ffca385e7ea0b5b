"""The recipe's JSON Schema, for editors: `python -m dualtrain.recipe.json_schema FILE`."""

import json
import sys
from pathlib import Path

from dualtrain.recipe.schema import Recipe


def schema_text() -> str:
    return json.dumps(Recipe.model_json_schema(), indent=1) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(schema_text(), encoding="utf-8")
