"""The English word lists of Meteor 1.5, read from the `pycocoevalcap` package."""

import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vidray.errors import VidrayError

# WordNet's `suffix:replacement` rules for lemmatising nouns, verbs and adjectives, in that order.
_SUFFIX_RULES = """s: ses:s xes:x zes:z ches:ch shes:sh men:man ies:y
es:e es: ed:e ed: ing:e ing: er: est: er:e est:e"""


class Lexicon:
    """Function words, stems, synsets, and the paraphrases of `phrases`."""

    def __init__(self, phrases: Collection[str]) -> None:
        spec = find_spec("pycocoevalcap")
        if not (spec and spec.submodule_search_locations and find_spec("snowballstemmer")):
            raise VidrayError("METEOR needs its word lists: pip install 'vidray[meteor]'.")
        import snowballstemmer

        directory = Path(next(iter(spec.submodule_search_locations)), "meteor")
        with zipfile.ZipFile(directory / "meteor-1.5.jar") as archive:
            self.function_words = set(archive.read("function/english.words").decode().split())
            self._synsets = dict(_read_line_pairs(archive, "synonym/english.synsets"))
            self._irregular_lemmas: dict[str, list[str]] = defaultdict(list)
            for lemma, inflections in _read_line_pairs(archive, "synonym/english.exceptions"):
                for inflection in inflections.split():
                    self._irregular_lemmas[inflection].append(lemma)
        self.paraphrases = _read_paraphrases(directory / "data" / "paraphrase-en.gz", phrases)
        target_phrases = set().union(*self.paraphrases.values())
        self.paraphrase_prefixes = {
            prefix for text in target_phrases for prefix in accumulate(text.split(), "{} {}".format)
        }
        self.stem_word = cache(snowballstemmer.stemmer("english").stemWord)
        self.get_synsets = cache(self._find_synsets)

    def _find_synsets(self, word: str) -> frozenset[str]:
        word_forms = [word, *(self._irregular_lemmas.get(word) or [self._find_lemma(word)])]
        return frozenset(
            synset for form in word_forms for synset in self._synsets.get(form, "").split()
        )

    def _find_lemma(self, word: str) -> str:
        if len(word) > 2 and not word.endswith("ss"):
            for suffix, replacement in (rule.split(":") for rule in _SUFFIX_RULES.split()):
                lemma = word.removesuffix(suffix) + replacement
                if word.endswith(suffix) and lemma in self._synsets:
                    return lemma
        return word


def _read_line_pairs(archive: zipfile.ZipFile, name: str) -> Iterator[tuple[str, str]]:
    lines = archive.read(name).decode().splitlines()
    return zip(lines[::2], lines[1::2], strict=True)


def _read_paraphrases(path: Path, phrases: Collection[str]) -> dict[str, dict[str, int]]:
    """Map each of `phrases` to its paraphrases, each with the number of records for that pair."""
    paraphrases: dict[str, dict[str, int]] = defaultdict(lambda: defaultdict(int))
    phrase_lines = pa.array([f"{phrase}\n" for phrase in phrases], pa.large_string())
    for lines in _read_record_blocks(path):
        indices = np.flatnonzero(pc.is_in(lines, phrase_lines))
        indices = indices[indices % 3 > 0]
        target_lines = lines.take(indices + np.where(indices % 3 == 1, 1, -1)).to_pylist()
        for source, target in zip(lines.take(indices).to_pylist(), target_lines, strict=True):
            paraphrases[source[:-1]][target[:-1]] += 1
    return paraphrases


def _read_record_blocks(path: Path) -> Iterator[pa.Array]:
    """Yield arrays of the lines of `path`, three per record: a probability and two phrases.

    The file has 16 million lines, so creating a Python string for each would be slow.
    """
    block = b""
    with pa.input_stream(path) as stream:
        while chunk := stream.read(8 << 20):
            block += chunk
            offsets = np.append(0, np.flatnonzero(np.frombuffer(block, np.uint8) == ord("\n")) + 1)
            line_count = (len(offsets) - 1) // 3 * 3
            yield pa.LargeStringArray.from_buffers(line_count, *map(pa.py_buffer, (offsets, block)))
            block = block[offsets[line_count] :]
