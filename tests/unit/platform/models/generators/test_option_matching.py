import pytest

from vidray.models.generators.option_matching import match_option

OPTIONS = ["red", "dark red", "a blue car", "not playing golf"]


@pytest.mark.parametrize(
    ("reply", "options", "expected_option"),
    [
        ('"Red."', OPTIONS, "red"),
        ("It is dark red.", OPTIONS, "dark red"),
        ("Answer: (B)", OPTIONS, "dark red"),
        ("The correct answer is 3.", OPTIONS, "a blue car"),
        ("C. A blue car", OPTIONS, "a blue car"),
        ("the blue car", OPTIONS, "a blue car"),
        ("He is not playing golf", OPTIONS, "not playing golf"),
        ("playing golf", OPTIONS, None),
        ("It isn't red", OPTIONS, None),
        ("red or a blue car", OPTIONS, None),
        ("bored", OPTIONS, None),
        ("E", OPTIONS, None),
        ("...", OPTIONS, None),
        ("1", ["2", "5"], None),
        ("Answer: 2", ["3", "2", "1"], "2"),
        ("Answer: a", ["B", "A"], "A"),
        ("man", ["man runs", "man sits"], None),
    ],
)
def test_match_option_returns_option_or_unchanged_reply(reply, options, expected_option):
    assert match_option(reply, options) == (expected_option or reply)
