"""The report of an ingest."""

from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from vidray.inspection import count_values
from vidray.store.tables import select_non_null_rows


@dataclass(frozen=True, slots=True)
class Reject:
    """A clip's name (`id`), and the `reason` why it could not be read."""

    id: str
    reason: str


@dataclass(frozen=True)
class IngestReport:
    """The result of an ingest. Each of the source's clips counts in `clips` or `rejected`."""

    clips: int
    samples: dict[str, int]
    """The sample count of each split."""
    rejected: list[Reject]
    rejected_samples: int
    """The number of samples that are omitted because their clips were rejected."""
    processed: int
    """The number of clips that this run read, excluding those processed by earlier runs."""
    store: str
    removed: int = 0
    """The number of clips that this run removed from the store."""
    replaced: list[str] = field(default_factory=list)
    """The names of the replaced sources: those in `replace`, and a moved source's old name."""
    absent_files: list[str] = field(default_factory=list)
    """A dataset's annotation files that this run did not find."""
    ignored_files: dict[str, int] = field(default_factory=dict)
    """The number of a directory's files that are neither videos nor images, by suffix."""
    kept: list[Reject] = field(default_factory=list)
    """The clips that keep their stored frames because their files are missing or corrupt."""
    unlisted: int = 0
    """The number of clips that the source no longer lists, kept because `prune` is false."""
    repaired: int = 0
    """The number of clips decoded again because their stored frames were missing or corrupt."""
    corrupt: list[str] = field(default_factory=list)
    """The ids of the store's clips, of any source, whose frames are still missing or corrupt."""

    @property
    def mostly_failed(self) -> bool:
        return len(self.rejected) > self.clips

    def describe_failure(self) -> str:
        """Return the error message for a report that is `mostly_failed`."""
        first_reject = self.rejected[0]
        return (
            f"{len(self.rejected)} of {len(self.rejected) + self.clips} clips were rejected, such "
            f"as {first_reject.id} ({first_reject.reason}). Fix the cause, then use "
            "--retry-rejects."
        )


def list_rejects(members: pa.Table) -> list[Reject]:
    rejects = select_non_null_rows(members, "reason")
    return list(map(Reject, rejects["clip"].to_pylist(), rejects["reason"].to_pylist()))


def build_report(
    members: pa.Table, samples: pa.Table, processed_count: int, store: str
) -> IngestReport:
    """Count the written and rejected `members`, and the `samples` of each."""
    rejects = select_non_null_rows(members, "reason")
    is_rejected = pc.is_in(samples["place"], rejects["place"])
    return IngestReport(
        clips=len(members) - len(rejects),
        samples=count_values(samples["split"].filter(pc.invert(is_rejected))),
        rejected=list_rejects(rejects),
        rejected_samples=pc.sum(is_rejected, min_count=0).as_py(),
        processed=processed_count,
        store=store,
    )
