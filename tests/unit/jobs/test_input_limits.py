import json
import math

import pandas as pd
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from support.command import run_command
from support.sources import build_tar_shard, read_source, select_fields
from vidray.errors import DatasetError, RecipeError, VidrayError
from vidray.runtime.limits import validate_frame_settings
from vidray.runtime.text_validation import MAX_LABEL_CHARACTERS, MAX_LIST_LENGTH
from vidray.schema import FrameSettings
from vidray.storage.json_parsing import MAX_NESTING_DEPTH, NestingDepthError, parse_json
from vidray_jobs.recipe_files import load_recipe
from vidray_jobs.yaml_parsing import parse_yaml
from vidray_pipelines.train.recipe import Recipe
from vidray_serving.settings import ServeSettings

EXCESSIVE_DEPTHS = [MAX_NESTING_DEPTH + 1, 900, 5000]
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a[{é"\\ :', max_size=8),
    lambda values: st.lists(values) | st.dictionaries(st.text("ab", max_size=3), values),
    max_leaves=20,
)


def build_nested_list_text(depth):
    return "[" * depth + "]" * depth


def write_rows(path, rows):
    data_frame = pd.DataFrame(rows)
    if path.suffix == ".parquet":
        data_frame.to_parquet(path)
    elif "json" in path.suffix:
        data_frame.to_json(path, orient="records", lines=path.suffix == ".jsonl")
    else:
        data_frame.to_csv(path, sep="\t" if path.suffix == ".tsv" else ",", index=False)
    return path


@settings(max_examples=60, derandomize=True)
@given(DOCUMENTS)
def test_parsers_round_trip_json_and_yaml_documents(document):
    assert parse_json(json.dumps(document).encode()) == document
    assert parse_yaml(yaml.safe_dump([document, document]), "x") == [document, document]


@settings(max_examples=150, derandomize=True)
@given(
    st.lists(
        st.sampled_from(
            [*"[]{},:-?\n '", "&a ", "*a", "<<: ", "x", "2024-13-01", "0x_", "1e999", "\0"]
            + [f"!!{tag} " for tag in ("int", "bool", "float", "timestamp", "set", "binary", "map")]
        ),
        max_size=12,
    ).map("".join)
)
def test_parse_yaml_matches_pyyaml_or_raises_recipe_error(text):
    try:
        document = parse_yaml(text, "x.yaml")
    except RecipeError as error:
        assert "x.yaml" in str(error)
    else:
        assert document == yaml.safe_load(text)


def test_parse_json_limits_depth_not_bracket_count():
    for text in (build_nested_list_text(MAX_NESTING_DEPTH), json.dumps([["[" * 500]] * 500)):
        assert parse_json(text) == json.loads(text)
    with pytest.raises(NestingDepthError):
        parse_json('{"a":' * MAX_NESTING_DEPTH + "[]" + "}" * MAX_NESTING_DEPTH)


@pytest.mark.parametrize("depth", EXCESSIVE_DEPTHS)
@pytest.mark.parametrize(
    ("file_name", "template", "options"),
    [
        ("m.json", "%s", {}),
        ("m.jsonl", '{"video": "a", "note": %s}', {}),
        ("m.csv", "video,question,answer,options\na,Who?,b,%s", {}),
        ("val_data.json", "%s", {"dataset": "didemo"}),
        ("test_videodatainfo.json", '{"videos": %s}', {"dataset": "msrvtt"}),
    ],
)
def test_readers_reject_deeply_nested_json(tmp_path, file_name, template, options, depth):
    (tmp_path / file_name).write_text(template % build_nested_list_text(depth))
    with pytest.raises(DatasetError, match=f"{file_name}.*limit of 100 levels"):
        read_source(tmp_path / file_name, **options)


@pytest.mark.parametrize(
    "cell",
    [
        "[['a'], ['b']]",
        "[{[]}]",
        f"['a', {'-' * 20_000}1]",
        f"['a', {'(' * 500}]",
        "['a'" + "+1" * 9000 + "]",
    ],
    ids=["nested", "unhashable", "unary", "parentheses", "binary"],
)
def test_options_cell_rejects_python_expression(tmp_path, cell):
    row = {"video": "a", "question": "Who?", "answer": "a", "options": cell}
    with pytest.raises(DatasetError, match="line 2: `options`") as error:
        read_source(write_rows(tmp_path / "m.csv", [row]))
    assert len(str(error.value)) < 600


def test_shard_rejects_only_clips_with_excessive_labels(tmp_path):
    labels = {
        "a.json": build_nested_list_text(20_000).encode(),
        "b.txt": b"x" * (MAX_LABEL_CHARACTERS + 1),
        "c.txt": b"a cat",
    }
    (tmp_path / "0.tar").write_bytes(
        build_tar_shard(labels | {f"{key}.jpg": b"x" for key in "abc"})
    )
    depth_error, length_error, absent_error = select_fields(read_source(tmp_path), "problem")
    assert "limit of 100 levels" in depth_error
    assert "the limit is 100,000" in length_error
    assert absent_error is None


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (build_nested_list_text(20_000), "limit of 100 levels"),
        (json.dumps({"m.csv:1": "x" * 200_000}), "the limit is 100,000"),
        (f'{{"m.csv:2": {"9" * 5000}}}', "at most 18 digits"),
    ],
    ids=["deep", "long", "large_number"],
)
def test_score_rejects_excessive_predictions(tmp_path, text, expected_message):
    (tmp_path / "m.csv").write_text("video,question,answer,options\na,Who?,b,\na,Who?,b,b|c\n")
    (tmp_path / "p.json").write_text(text)
    assert expected_message in run_command("score", tmp_path / "p.json", tmp_path / "m.csv")[0]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".json", ".parquet"])
@pytest.mark.parametrize("column", ["video", "caption", "question", "answer", "options", "split"])
def test_manifest_limits_text_length(tmp_path, suffix, column):
    row = {"video": "a", "question": "Who?", "answer": "b"}
    for length in (MAX_LABEL_CHARACTERS + 1, 500_000):
        path = write_rows(tmp_path / f"m{suffix}", [row | {column: "x" * length}])
        with pytest.raises(
            DatasetError, match=r"(line|item|row) [12]: .*limit is 100,000"
        ) as error:
            read_source(path)
        assert len(str(error.value)) < 600


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl"])
def test_manifest_keeps_answer_at_limit(tmp_path, suffix):
    answer = 'é"' * (MAX_LABEL_CHARACTERS // 2)
    row = {"video": "a", "question": "Why?", "answer": answer}
    assert select_fields(read_source(write_rows(tmp_path / f"m{suffix}", [row])), "answers") == [
        [answer]
    ]


@pytest.mark.parametrize(
    ("cells", "expected_message"),
    [
        ({"options": ["b"] * (MAX_LIST_LENGTH + 1)}, "the limit is 10,000"),
        ({"options": "b|" * (MAX_LIST_LENGTH + 1)}, "the limit is 10,000"),
        ({"options": ["b", "x" * 200_000]}, "the limit is 100,000"),
        ({"end": "1e999"}, "the limit is"),
        ({"end": "9" * 5000 + ":00"}, "Write seconds"),
        ({"end": "9" * 90_000 + "x"}, "Write seconds"),
    ],
)
def test_manifest_limits_lists_and_times(tmp_path, cells, expected_message):
    row = {"video": "a", "question": "Who?", "answer": "b"} | cells
    with pytest.raises(DatasetError, match=expected_message):
        read_source(write_rows(tmp_path / "m.jsonl", [row]))


def build_alias_chain(template, length):
    lines = [
        f"k{index}: &a{index} {template.replace('*', f'*a{index - 1}')}"
        for index in range(1, length)
    ]
    return "\n".join(["k0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (f"task: {build_nested_list_text(500)}", "limit of 100 levels"),
        ("- " * 5000, "limit of 100 levels"),
        ("task: &a [*a]", "limit of 100 levels"),
        (build_alias_chain("[*]", 2000), "limit of 100 levels"),
        (build_alias_chain("[*, *, *, *]", 30), "limit of 10,000 values"),
        (build_alias_chain("{<<: [*, *, *, *]}", 30), "limit of 10,000 values"),
        ("task: " + "x" * 2**20, "limit of 1,048,576 bytes"),
        ("epochs: " + "9" * 5000, "not valid YAML"),
        ("epochs: 0x" + "f" * 5000, "not valid YAML"),
        ("extends: ~no-such-user/" + "x" * 5000, "neither a file"),
    ],
    ids=lambda value: value[:24],
)
def test_recipe_rejects_excessive_yaml(tmp_path, text, expected_message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(RecipeError, match=expected_message):
        load_recipe(tmp_path / "r.yaml", ["store=s"])


@pytest.mark.parametrize(
    "override", ["task=" + "- " * 5000, "a." * 5000 + "a=1"], ids=["value", "key"]
)
def test_override_rejects_deep_nesting(override):
    with pytest.raises(RecipeError, match="limit of 100 levels"):
        load_recipe("sevit-laptop", ["store=s", override])


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("batch_size=016", "base 8"),
        ("checkpoint_minutes=1:30", "base 60"),
        ("epochs=yes", "epochs: expected a number"),
        ("model.temperature=on", "model.temperature: expected a number"),
    ],
)
def test_recipe_rejects_ambiguous_yaml_numbers(override, expected_message):
    with pytest.raises(RecipeError, match=expected_message):
        load_recipe("sevit-laptop", ["store=s", override])


def find_unbounded_numbers(schema, key_path):
    is_bounded = schema.keys() & {"maximum", "exclusiveMaximum", "enum", "const"}
    if schema.get("type") in ("integer", "number") and not is_bounded:
        yield key_path
    for name, child_schema in (schema.get("$defs", {}) | schema.get("properties", {})).items():
        yield from find_unbounded_numbers(child_schema, f"{key_path}.{name}")
    element_schemas = [schema.get("items"), schema.get("additionalProperties")]
    for child_schema in (
        *schema.get("anyOf", ()),
        *schema.get("prefixItems", ()),
        *element_schemas,
    ):
        if isinstance(child_schema, dict):
            yield from find_unbounded_numbers(child_schema, key_path)


@pytest.mark.parametrize("settings_class", [Recipe, ServeSettings])
def test_numeric_settings_have_upper_limits(settings_class):
    schema = settings_class.model_json_schema()
    assert list(find_unbounded_numbers(schema, settings_class.__name__)) == []


def test_recipe_accepts_aliases_and_merge_keys(tmp_path):
    (tmp_path / "r.yaml").write_text("model: {<<: {train_k: &k 3, test_k: 1}, test_k: *k}")
    model = load_recipe(tmp_path / "r.yaml", ["store=s"]).model
    assert (model.train_k, model.test_k) == (3, 3)


@pytest.mark.parametrize("name", ["count", "fps", "short_side", "quality"])
@pytest.mark.parametrize("value", [100_000_000, 0, -1, math.nan, math.inf, True, "8"])
def test_frame_settings_are_bounded(name, value):
    validate_frame_settings(FrameSettings(**{name: 8}))
    with pytest.raises(VidrayError, match=f"{name} must be"):
        validate_frame_settings(FrameSettings(**{name: value}))
