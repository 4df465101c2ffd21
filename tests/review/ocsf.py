"""Checks each line of a file against the published schema of its OCSF class."""

import functools
import json
import sys

from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema


@functools.cache
def validator(version, uid, profiles):
    schema = OcsfJsonSchemaEmbedded(get_ocsf_schema(version=version))
    name = schema.lookup_class_name_from_uid(class_uid=uid)
    return Draft202012Validator(schema.get_class_schema(class_name=name, profiles=list(profiles)))


with open(sys.argv[1]) as lines:
    events = [json.loads(line) for line in lines]
for event in events:
    about = event["metadata"]
    validator(about["version"], event["class_uid"], tuple(about["profiles"])).validate(event)
    assert event["type_uid"] == event["class_uid"] * 100 + event["activity_id"]
print(len(events), "events in", *sorted({event["class_uid"] for event in events}))
