"""YAML, booleans and variables, as Docker Compose reads them."""

import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import yaml

# PyYAML has the types of YAML 1.1, where NO is false and 22:22 is a number. Compose has these.
PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(?:0[xX][\da-fA-F_]+|0[oO]?[0-7_]+|0[bB][01_]+|0|[1-9][\d_]*)",
    "float": r"[-+]?(?:\.\d[\d_]*|\d[\d_]*(?:\.[\d_]*)?)(?:[eE][-+]?\d+)?",
    "merge": r"<<",
}
BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "on"), True),
    **dict.fromkeys(("false", "no", "n", "off"), False),
}
VARIABLE = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?:\}|(:?)([-+?]))|\{)", re.ASCII)


class Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [
            (f"tag:yaml.org,2002:{tag}", re.compile(f"(?:{pattern})\\Z", re.ASCII))
            for tag, pattern in PLAIN_SCALARS.items()
        ]
    }

    def construct_yaml_int(self, node: yaml.ScalarNode) -> int:
        digits = node.value.replace("_", "")
        return int(digits, 8 if re.fullmatch(r"[-+]?0\d+", digits) else 0)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.MarkedYAMLError(
                    None, None, f"{key.value} is there twice", key.start_mark
                )
            seen.add(key.value)
        return node


Loader.add_constructor("tag:yaml.org,2002:int", Loader.construct_yaml_int)


def load(path: Path) -> object:
    with path.open("rb") as file:
        try:
            return yaml.load(file, Loader)
        except yaml.YAMLError as error:
            raise refusal(str(path), str(error)) from None


def fill(value: Any, known: Mapping[str, str]) -> Any:
    """Fills variables into the strings of a parsed document, so no value can change its shape."""
    if isinstance(value, dict):
        return {key: fill(item, known) for key, item in value.items()}
    if isinstance(value, list):
        return [fill(item, known) for item in value]
    if not isinstance(value, str):
        return value
    filled, rest = "", value
    while match := VARIABLE.search(rest):
        filled, rest = filled + rest[: match.start()], rest[match.end() :]
        name, colon, operator = match[1] or match[2], match[3], match[4]
        operand = ""
        if operator:
            operand, rest = split_operand(rest)
        is_set = name in known and bool(known[name] or not colon)
        if match[0] == "$$":
            filled += "$"
        elif name is None:
            raise refusal(repr(value), "write $NAME, ${NAME}, ${NAME:-default}, or $$ for a $")
        elif operator == "+":
            filled += fill(operand, known) if is_set else ""
        elif is_set:
            filled += known[name]
        elif operator == "-":
            filled += fill(operand, known)
        else:
            remedy = fill(operand, known) or "Set it, give a default, or write $$ for a $"
            raise refusal(f"${name}", f"it is not set. {remedy}")
    return filled + rest


def split_operand(text: str) -> tuple[str, str]:
    """What comes before the brace that closes a variable, and what comes after it."""
    depth = 1
    for brace in re.finditer(r"[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()], text[brace.end() :]
    raise refusal(repr(text), "a ${ before it lacks its }")


def boolean(keys: Mapping[str, Any], name: str) -> bool:
    """A value that came from a variable is a string."""
    word = text(keys.get(name, False))
    if word.lower() not in BOOLEANS:
        raise refusal(f"{name}: {word}", "give true or false")
    return BOOLEANS[word.lower()]


def text(value: object) -> str:
    """A scalar as Go prints it."""
    if isinstance(value, float):
        number = Decimal(repr(value)).normalize()
        is_plain = -4 <= number.adjusted() < 6
        return f"{number:f}" if is_plain else f"{value:.{len(number.as_tuple().digits) - 1}e}"
    if isinstance(value, dict | list):
        raise refusal(str(value), "give a string, in quotes if it has a colon or brackets")
    return str(value).lower() if isinstance(value, bool) else str(value)


def refusal(what: str, remedy: str) -> ValueError:
    return ValueError(f"the casemate sandbox cannot honour {what}: {remedy}")
