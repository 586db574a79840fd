"""The retriever worker, which selects each question's frames and searches the index."""

from collections.abc import Sequence
from dataclasses import replace

from vidray.inference.answering import retrieve_evidence
from vidray.inference.search import retrieve_hits
from vidray.models.encoders import DualEncoder, load_encoder
from vidray.models.frame_retriever import FrameRetriever
from vidray.models.interfaces import AnswerRequest
from vidray.retrieval.frame_index import FaissIndex, FrameIndex, Hit
from vidray.schema import EncoderId
from vidray_serving.releases.release import LiveIndexOpener, ServedModel
from vidray_serving.workers.base import ModelWorker
from vidray_serving.workers.jobs import AnswerJob, JobResult, SearchJob, run_in_batches


class RetrieverWorker(ModelWorker[DualEncoder]):
    """Retrieves evidence frames and search hits. It loads only the encoder's text tower."""

    def __init__(self, open_index: LiveIndexOpener) -> None:
        super().__init__()
        self._open_index = open_index

    def load_model(self, served_model: ServedModel) -> EncoderId:
        """Load the encoder of `served_model`; return its id, with the source path as its name."""
        served_model.fetch_files()
        encoder_name = served_model.restore_source_paths(served_model.encoder_name)
        return replace(self.get_model(served_model).encoder_id, name=encoder_name)

    def retrieve_evidence(self, jobs: Sequence[AnswerJob]) -> list[JobResult]:
        """Return the `AnswerRequest` of each of `jobs`, with its `retrieval` set."""
        return run_in_batches(jobs, self._retrieve_evidence_batch)

    def retrieve_hits(self, jobs: Sequence[SearchJob]) -> list[JobResult]:
        """Return a list of `Hit` for each of `jobs`, before any reranking."""
        return run_in_batches(jobs, self._retrieve_hits_batch)

    def _retrieve_evidence_batch(self, jobs: list[AnswerJob]) -> list[AnswerRequest]:
        release, video = jobs[0].release, jobs[0].video
        frame_index: FrameIndex = self._open_index(release)
        if video and video.upload and video.is_transient:
            frames_file = video.upload.open_frames_file(release.library_key)
            frame_index = FaissIndex([frames_file.read_vectors(video.id)])
        retriever = FrameRetriever(self.get_model(release.model), frame_index)
        return retrieve_evidence(retriever, [job.request for job in jobs])

    def _retrieve_hits_batch(self, jobs: list[SearchJob]) -> list[list[Hit]]:
        release = jobs[0].release
        retriever = FrameRetriever(self.get_model(release.model), self._open_index(release))
        return retrieve_hits(retriever, [job.request for job in jobs])

    def _create_model(self, served_model: ServedModel, is_captioner: bool) -> DualEncoder:
        encoder = load_encoder(served_model.encoder_name)
        # The first `embed_texts` call loads the weights and tokenizer, which would delay a request.
        encoder.embed_texts(["ready"])
        return encoder
