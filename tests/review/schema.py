"""Prints, for each policy file after the schema, whether the schema takes it."""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import validators

schema = json.loads(Path(sys.argv[1]).read_text())
validator = validators.validator_for(schema, default=None)
validator.check_schema(schema)
for name in sys.argv[2:]:
    print(validator(schema).is_valid(tomllib.loads(Path(name).read_text())))
