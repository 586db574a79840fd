"""The benchmark registry. A new dataset is a module in `benchmarks/` and a `BENCHMARKS` entry."""
# ruff: noqa: E501

import re
from collections.abc import Collection
from dataclasses import dataclass

from vidray.errors import DatasetError

USER_LABELS_NAME = "own"  # The `--benchmark` value for user labels, which have an empty tag.


@dataclass(frozen=True)
class Benchmark:
    """A registry entry. A dataset's first entry sets `videos` and `is_images` for the dataset."""

    name: str  # The benchmark's sample tag. The part before the first hyphen is the dataset name.
    tasks: str  # The space-separated tasks for which this benchmark is the default.
    reader: str  # `module.function` in `vidray.datasets.benchmarks`, called once per file.
    files: tuple[str, ...]  # Name patterns with splits in braces. Earlier patterns take precedence.
    needs: str = ""  # A description of other files that must be in the same directory.
    videos: str = ""  # The file name pattern of the videos, for listings and error messages.
    is_images: bool = False  # If unset, an image with a clip's name is ignored as a thumbnail.
    votes: int = 1  # The number of annotators who must have given an answer for a score of 1.

    @property
    def dataset(self) -> str:
        """The dataset's name. Its benchmarks share their videos and are ingested together."""
        return self.name.partition("-")[0]


@dataclass(frozen=True)
class Dataset:
    """A group of benchmarks, and the file name pattern of the `videos` that they share."""

    name: str
    videos: str
    benchmarks: list[Benchmark]


# fmt: off
BENCHMARKS = (
    Benchmark("webvid", "caption retrieval", "webvid.read_captions", ("results_10M_{train,val}.csv", "results_2M_{train,val}.csv"), videos="<videoid>.mp4; those not found are downloaded"),
    Benchmark("cc3m", "caption retrieval", "cc3m.read_captions", ("Train_GCC-training.tsv", "Validation_GCC-1.1.0-Validation.tsv"), videos="cc3m-<split>-<row>.jpg; those not found are downloaded", is_images=True),
    Benchmark("msrvtt-caption", "caption", "msrvtt.read_captions", ("{train_val,test}_videodatainfo.json",), videos="video<N>.mp4"),
    Benchmark("msrvtt-1ka", "retrieval", "msrvtt.read_retrieval_captions", ("MSRVTT_JSFUSION_test.csv", "MSRVTT_train.9k.csv"), "both videodatainfo files for the 9k split"),
    Benchmark("msrvtt-qa", "qa", "msrvtt.read_questions", ("{train,val,test}_qa.json", "msrvtt_qa_{train,val,test}.jsonl")),
    Benchmark("msrvtt-mc", "choice", "msrvtt.read_choices", ("mc_test.jsonl", "msrvtt_mc_test.jsonl")),
    Benchmark("msvd-caption", "caption retrieval", "msvd.read_captions", ("sents_{train,val,test}_lc_nopunc.txt", "AllVideoDescriptions.txt", "MSR Video Description Corpus.csv", "video_corpus.csv"), "youtube_mapping.txt", videos="<youtube id>_<start>_<end>.avi"),
    Benchmark("msvd-qa", "qa", "msvd.read_questions", ("{train,val,test}_qa.json",), "youtube_mapping.txt"),
    Benchmark("didemo", "retrieval", "didemo.read_paragraphs", ("{train,val,test}_data.json",), videos="<user>_<flickr id>_<secret>.<any>"),
    Benchmark("lsmdc-retrieval", "retrieval", "lsmdc.read_captions", ("LSMDC16_annos_{training,val}.csv", "LSMDC16_challenge_1000_publictect.csv"), videos="<clip id>.avi"),
    Benchmark("lsmdc-mc", "choice", "lsmdc.read_choices", ("LSMDC16_multiple_choice_{train,valid,test_randomized}.csv",)),
    Benchmark("lsmdc-fib", "qa", "lsmdc.read_fill_in_blanks", ("LSMDC16_annos_{training,val,test}_FIB.csv",)),
    Benchmark("tgif-action", "choice", "tgif.read_choices", ("{Train,Test}_action_question.csv",), videos="<gif_name>.gif"),
    Benchmark("tgif-transition", "choice", "tgif.read_choices", ("{Train,Test}_transition_question.csv",)),
    Benchmark("tgif-frame", "qa", "tgif.read_questions", ("{Train,Test}_frameqa_question.csv",)),
    Benchmark("ivqa", "qa", "ivqa.read_questions", ("{train,val,test}.csv",), videos="<video_id>_<start>_<end>.webm", votes=2),
    Benchmark("nextqa", "choice", "nextqa.read_choices", ("{train,val,test}.csv",), videos="<video>.mp4"),
    Benchmark("nextqa-atp-hard", "", "nextqa.read_hard_choices", ("atp-hard-ct4.txt",), "val.csv"),
    Benchmark("activitynet-qa", "qa", "activitynet.read_questions", ("{train,val,test}_a.json", "{train,val,test}_q.json"), "both files of each split", videos="v_<video_name>.mp4"),
)
# fmt: on


def list_datasets() -> list[Dataset]:
    """Return the datasets in the order of `BENCHMARKS`."""
    benchmarks_by_dataset: dict[str, list[Benchmark]] = {}
    for benchmark in BENCHMARKS:
        benchmarks_by_dataset.setdefault(benchmark.dataset, []).append(benchmark)
    return [Dataset(name, group[0].videos, group) for name, group in benchmarks_by_dataset.items()]


def get_benchmarks(name: str) -> list[Benchmark]:
    """Return the benchmarks of the dataset `name`, or raise `DatasetError` if it is unknown."""
    datasets_by_name = {dataset.name: dataset for dataset in list_datasets()}
    if name in datasets_by_name:
        return datasets_by_name[name].benchmarks
    for benchmark in BENCHMARKS:
        if benchmark.name == name:
            raise DatasetError(f"{name} is part of a dataset: use --dataset {benchmark.dataset}.")
    raise DatasetError(f"There is no dataset {name!r}. Choose from {', '.join(datasets_by_name)}.")


def get_required_votes(tag: str) -> int:
    """Return `Benchmark.votes` of the benchmark `tag`, or 1 if it is not in `BENCHMARKS`."""
    return next((benchmark.votes for benchmark in BENCHMARKS if benchmark.name == tag), 1)


def expand_file_pattern(pattern: str) -> dict[str, str]:
    """Expand the braces in `pattern`, mapping each file name to the alternative that it contains."""
    if not (match := re.fullmatch(r"(.*)\{(.*)\}(.*)", pattern)):
        return {pattern: ""}
    return {match[1] + choice + match[3]: choice for choice in match[2].split(",")}


def select_benchmark(task: str, tags: Collection[str], requested_name: str | None) -> str | None:
    """Return the tag of `requested_name`, else the default for `task`; None if `tags` is empty."""
    tags = set(tags)
    choices_text = ", ".join(sorted(tag or USER_LABELS_NAME for tag in tags)) or "none"
    if requested_name is not None:
        if (tag := "" if requested_name == USER_LABELS_NAME else requested_name) not in tags:
            raise DatasetError(
                f"There are no {task} samples of the benchmark {requested_name!r}. "
                f"The choices for --benchmark NAME are: {choices_text}."
            )
        return tag
    non_default_tags = {entry.name for entry in BENCHMARKS if task not in entry.tasks.split()}
    # If no entry of `BENCHMARKS` lists `task`, as with pre-training, all `tags` are candidates.
    has_default = len(non_default_tags) < len(BENCHMARKS)
    candidate_tags = (tags - non_default_tags if has_default else tags) or tags
    if len(candidate_tags) > 1:
        raise DatasetError(
            f"Several benchmarks have {task} samples: {choices_text}. "
            "Choose one with --benchmark NAME or, in a recipe, benchmark=NAME."
        )
    return next(iter(candidate_tags), None)
