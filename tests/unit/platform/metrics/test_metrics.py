import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidray.errors import VidrayError
from vidray.metrics import answer_credit, rank_of, score_answers, score_captions, score_ranks
from vidray.metrics.captions import tokenize_caption
from vidray.schema import Sample

SENTENCES = st.lists(
    st.sampled_from(["a", "the", "dog", "cat", "runs", "sits"]), min_size=1, max_size=9
).map(" ".join)


def create_question(answers, text="what is it?", clip_id="c", **fields):
    return Sample("q", clip_id, fields.pop("kind", "qa"), "test", text, answers, **fields)


def test_answer_credit_normalizes_only_user_labels():
    assert answer_credit(create_question(["T-shirt"]), " t - shirt.") == 1
    assert answer_credit(create_question(["1.5"]), "15") == 0
    assert answer_credit(create_question(["C++"]), "c") == 0
    assert answer_credit(create_question(["A"], kind="choice", options=["a", "A"]), "a") == 0
    scores = score_answers([create_question(["yes"], benchmark="activitynet-qa")], ["Yes."])
    assert (scores["accuracy"], scores["accuracy/normalized"]) == (0, 100)


def test_answer_credit_accepts_lowercased_benchmark_label():
    sample = create_question(["SOMEONE"], benchmark="lsmdc-fib")
    assert [
        answer_credit(sample, prediction) for prediction in ("someone", "SOMEONE", "Someone")
    ] == [1, 1, 0]


def test_answer_credit_requires_two_ivqa_votes_for_full_score():
    sample = create_question(["a", "a", "a", "b", "c"], benchmark="ivqa")
    assert [answer_credit(sample, answer) for answer in "abd"] == [1, 0.5, 0]


def test_score_answers_aggregates_by_type_and_length():
    samples = [
        create_question(["a"], "Who's there?", clip_id="short"),
        create_question(["a"], group="causal.why", clip_id="long"),
        create_question(["a"], group="causal.why", clip_id="long"),
        create_question(["a"], group="causal.how (é)", clip_id="unknown"),
    ]
    scores = score_answers(samples, list("aaab"), {"short": 3, "long": 61})
    assert scores == pytest.approx(
        {
            "accuracy": 75,
            "accuracy/type/who": 100,
            "accuracy/type/causal": 200 / 3,
            "accuracy/type/causal.why": 100,
            "accuracy/type/causal.how_": 0,
            "accuracy/length/under_15s": 100,
            "accuracy/length/over_60s": 100,
        }
    )
    assert all(re.fullmatch(r"[A-Za-z0-9_./-]+", key) for key in scores)


@settings(max_examples=50)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=6))
def test_score_ranks_averages_over_all_tie_orders(scores):
    ranks = [
        sorted(order, key=lambda candidate: -scores[candidate]).index(0) + 1
        for order in itertools.permutations(range(len(scores)))
    ]
    result = score_ranks(*rank_of(np.array([scores]), [0]))
    assert result["r1"] == pytest.approx(100 * np.mean(np.array(ranks) <= 1))
    assert result["r5"] == pytest.approx(100 * np.mean(np.array(ranks) <= 5))
    assert result["median_rank"] == pytest.approx(np.mean(ranks))


def test_score_ranks_gives_chance_level_for_constant_scores():
    result = score_ranks(*rank_of(np.ones((50, 100)), np.arange(50)))
    assert result == pytest.approx({"r1": 1, "r5": 5, "r10": 10, "median_rank": 50.5})


@settings(max_examples=60)
@given(
    st.lists(
        st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=1, max_size=5
    )
)
def test_score_captions_matches_pycocoevalcap(examples):
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    predictions, references = zip(*examples, strict=True)
    coco_inputs = (
        dict(enumerate(references)),
        {index: [text] for index, text in enumerate(predictions)},
    )
    scores = score_captions(references, predictions)
    assert scores["cider"] == pytest.approx(100 * Cider().compute_score(*coco_inputs)[0], abs=1e-6)
    assert scores["rouge_l"] == pytest.approx(100 * Rouge().compute_score(*coco_inputs)[0])
    # Without a matching 4-gram, `bleu4` is 0, whereas COCO's is a ratio of two epsilons.
    if scores["bleu4"]:
        assert scores["bleu4"] == pytest.approx(
            100 * Bleu().compute_score(*coco_inputs, verbose=0)[0][3]
        )


def test_score_captions_gives_zero_for_empty_captions():
    scores = score_captions([["a dog"], ["..."]], ["", "a cat"])
    assert scores == {"cider": 0, "bleu4": 0, "rouge_l": 0}


def test_tokenize_caption_follows_penn_treebank_rules():
    caption = 'A man\'s T-shirt doesn\u2019t say "U.S."; he cannot pay $1,000.50 (yet)...'
    expected_tokens = "a man 's t-shirt does n't say u.s. he can not pay $ 1,000.50 -lrb- yet -rrb-"
    assert " ".join(tokenize_caption(caption)) == expected_tokens


@pytest.mark.parametrize(
    "invalid_call",
    [
        lambda: score_answers([create_question(["a"])], []),
        lambda: score_answers([], []),
        lambda: score_captions([[]], ["a"]),
        lambda: score_captions([["a"]], ["a", "b"]),
        lambda: score_ranks([], []),
        lambda: rank_of(np.array([[np.nan, 0.0]]), [0]),
    ],
)
def test_metrics_reject_invalid_inputs(invalid_call):
    with pytest.raises(VidrayError):
        invalid_call()
