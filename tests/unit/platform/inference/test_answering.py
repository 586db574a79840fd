"""Running retrieval and generation separately gives the same answers as `answer_prompts`."""

import pickle

import pytest

from support.frames import InMemoryFrameSource, create_random_jpegs
from vidray.errors import ModelError
from vidray.inference.answering import answer_prompts, retrieve_evidence
from vidray.models.encoders import load_encoder
from vidray.models.frame_retriever import FrameRetriever
from vidray.models.interfaces import AnswerRequest
from vidray.models.placeholder_frames import PlaceholderFrameSource
from vidray.models.registry import load_answer_model, load_model
from vidray.models.sevit.config import SevitConfig
from vidray.retrieval.retriever import RetrievalConfig, RetrievalQuery
from vidray.schema import Prompt

PROMPT = Prompt("what colour is the video?")


@pytest.fixture(scope="module")
def sevit_config(blip_directory, clip_directory):
    return SevitConfig(generator=blip_directory, retriever=clip_directory, max_output_tokens=3)


@pytest.fixture(scope="module")
def video_model(sevit_config):
    return load_model(sevit_config)


@pytest.fixture(scope="module")
def frame_source(clip_directory):
    return InMemoryFrameSource(
        load_encoder(clip_directory), {"a": create_random_jpegs(6), "b": create_random_jpegs(3, 1)}
    )


@pytest.fixture(scope="module")
def retriever(clip_directory, frame_source):
    return FrameRetriever(load_encoder(clip_directory), frame_source.index)


@pytest.mark.parametrize(
    ("options", "evidence_count"),
    [({"k": 4}, 4), ({"k": 2, "fusion": "fid"}, 2), ({"selector": "none"}, 0)],
)
def test_separate_stages_match_answer_prompts(
    sevit_config, video_model, frame_source, retriever, options, evidence_count
):
    request_config = sevit_config.apply_request_options(**options)
    expected_answers = answer_prompts(
        video_model, [PROMPT], frame_source.create_batch("a"), request_config
    )
    assert len(expected_answers[0].evidence) == evidence_count
    assert video_model.config == sevit_config
    requests = retrieve_evidence(retriever, [AnswerRequest(PROMPT, "a", request_config)])
    serialized_requests = pickle.dumps(requests)
    assert b"torch" not in serialized_requests
    answers = load_answer_model(sevit_config).generate_answers(
        pickle.loads(serialized_requests), frame_source
    )
    assert answers == expected_answers


def test_answer_model_answers_without_retrieval(sevit_config, video_model):
    requests = [AnswerRequest(Prompt("which?", ["red", "blue"]), "", sevit_config)]
    [answer] = video_model.generate_answers(requests, PlaceholderFrameSource())
    assert answer.text in ("red", "blue")
    assert answer.evidence == []


def test_answer_model_validates_fusion_per_request(sevit_config):
    unsupported_config = sevit_config.with_overrides(fusion="early")
    answer_model = load_answer_model(unsupported_config)
    answer_model.validate_config(sevit_config)
    with pytest.raises(ModelError, match="mar or fid"):
        answer_model.validate_config(unsupported_config)


def test_frame_retriever_answers_mixed_queries_in_order(retriever):
    queries = [
        RetrievalQuery("red", "a", RetrievalConfig(3, generic_discount=0.7)),
        RetrievalQuery("red", None, RetrievalConfig(2)),
        RetrievalQuery("red", "b", RetrievalConfig(1)),
    ]
    top_3_result, search_result, top_1_result = retriever.retrieve_segments(queries)
    best_indices = sorted((-top_3_result.relevance.scores).argsort()[:3])
    assert [hit.frame_index for hit in top_3_result.segments] == best_indices
    assert [hit.segment.start_seconds for hit in top_3_result.segments] == best_indices
    search_scores = {hit.segment: hit.score for hit in search_result.segments}
    assert {segment.clip_id for segment in search_scores} == {"a", "b"}
    [top_1_hit] = top_1_result.segments
    assert search_scores[top_1_hit.segment] == pytest.approx(top_1_hit.score, abs=1e-6)
