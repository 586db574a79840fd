"""YAML parsing for recipes and overrides, with limits on size, nesting and alias expansion."""

import re
from collections import Counter
from typing import Any

import yaml

from vidray.errors import RecipeError
from vidray.storage.json_parsing import MAX_NESTING_DEPTH, NestingDepthError

MAX_YAML_BYTES = 2**20
MAX_NUMBER_LENGTH = 100
MAX_VALUE_COUNT = 10_000
"""The maximum number of values after alias expansion."""
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """Parse `text` as one YAML document. `origin` names the file or override in errors."""
    if len(text) > MAX_YAML_BYTES:
        raise RecipeError(f"{origin} exceeds the limit of {MAX_YAML_BYTES:,} bytes for a recipe.")
    try:
        return yaml.load(text, _LimitedLoader)
    # PyYAML's constructors raise built-in errors for values such as 2024-13-01 or `!!bool x`.
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        summary_line, *detail_lines = str(error)[:1000].split("\n")
        raise RecipeError(f"{origin} is not valid YAML: {summary_line}", *detail_lines) from error


class _LimitedLoader(yaml.SafeLoader):
    """Enforces `MAX_NESTING_DEPTH`, `MAX_VALUE_COUNT` and `MAX_NUMBER_LENGTH`.

    It also rejects duplicate keys, which PyYAML would overwrite.
    """

    _depth = 0
    _node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._node_count += 1
        _validate_size(self._depth, self._node_count)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        # An alias shares its anchor's node, so this traversal visits the expanded document.
        stack, node_count = [(node, 1)], 1
        while stack:
            parent, depth = stack.pop()
            children = _get_children(parent)
            node_count += len(children)
            _validate_size(depth, node_count)
            stack.extend((child, depth + 1) for child in children)
        return super().construct_document(node)

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if node.tag in _NUMBER_TAGS:
            _validate_number(node.value, node.start_mark.line + 1)
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        key_counts = Counter(key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for key, occurrence_count in key_counts.items():
            if occurrence_count > 1:
                raise yaml.YAMLError(f"the key {key!r} is given twice")
        return node


def _validate_number(text: str, line_number: int) -> None:
    # Python cannot print an integer of over 4,300 digits, even in an error message.
    if len(text) > MAX_NUMBER_LENGTH:
        raise yaml.YAMLError(
            f"the number on line {line_number} exceeds the limit of {MAX_NUMBER_LENGTH} digits"
        )
    if re.fullmatch(r"[-+]?0+[1-7][0-7_]+|.*:.*", text):
        raise yaml.YAMLError(
            f"{text} on line {line_number} would be read in base {60 if ':' in text else 8}. "
            "Write a decimal number without leading zeros, or put text in quotes."
        )


def _get_children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _validate_size(depth: int, node_count: int) -> None:
    if depth > MAX_NESTING_DEPTH:
        raise NestingDepthError
    if node_count > MAX_VALUE_COUNT:
        raise yaml.YAMLError(
            f"it exceeds the limit of {MAX_VALUE_COUNT:,} values, counting those of its aliases"
        )
