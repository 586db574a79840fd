"""Batches through the retriever and generator workers."""

from support.client import QUESTIONS, is_same_answer
from support.serving import assert_batch_equals_single_requests, create_answer_job, run_answer_jobs
from vidray.schema import Prompt


def test_batch_isolates_invalid_question(client, video_id):
    questions_and_frame_counts = [
        (QUESTIONS[0], 3),
        ("? " * 900, 3),
        (QUESTIONS[1], 3),
        (QUESTIONS[2], 2),
    ]
    jobs = [
        create_answer_job(client, video_id, Prompt(question), k=frame_count)
        for question, frame_count in questions_and_frame_counts
    ]
    retrieval_results = client.backend.retriever.worker.retrieve_evidence(jobs)
    assert [result.batch_size for result in retrieval_results] == [3, 3, 3, 1]
    answers = [result.value for result in run_answer_jobs(client.backend, jobs)]
    assert "reads at most 512" in str(answers[1])
    for index in (0, 2, 3):
        question, frame_count = questions_and_frame_counts[index]
        assert is_same_answer(
            client.ask_question(video_id, question, k=frame_count), answers[index]
        )


def test_mixed_batch_equals_single_requests(client, video_id):
    option_sets = [{}, {"k": 2}, {"selector": "uniform"}, {"fusion": "fid"}]
    assert_batch_equals_single_requests(client, [video_id, "other"], option_sets)
