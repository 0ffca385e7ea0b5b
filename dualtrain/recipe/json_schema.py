"""The recipe's JSON Schema, for editors: `python -m dualtrain.recipe.json_schema FILE`."""

import json
import sys
from pathlib import Path

from dualtrain.recipe.schema import Recipe


def schema_text() -> str:
    schema = Recipe.model_json_schema()
    for name, section in schema["properties"].items():
        if "$ref" in section and name not in schema["required"]:  # YAML reads one that holds only comments as null.
            section["anyOf"] = [{"$ref": section.pop("$ref")}, {"type": "null"}]
    return json.dumps(schema, indent=1) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(schema_text(), encoding="utf-8")
