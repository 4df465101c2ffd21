"""Prints, for each policy file or log of events after the schema, whether the schema takes it."""

import json
import sys
import tomllib
from pathlib import Path

from jsonschema import validators

schema = json.loads(Path(sys.argv[1]).read_text())
validator = validators.validator_for(schema, default=None)
validator.check_schema(schema)
for name in sys.argv[2:]:
    text = Path(name).read_text()
    is_log = name.endswith(".jsonl")
    documents = map(json.loads, text.splitlines()) if is_log else [tomllib.loads(text)]
    print(all(map(validator(schema).is_valid, documents)))
