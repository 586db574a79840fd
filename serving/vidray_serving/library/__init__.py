"""The uploads on disk. All other state of the service is a cache of this library or of a store."""

from vidray_serving.library.directory import Library, UploadedVectors
from vidray_serving.library.upload import IndexingOutcome, Upload

__all__ = ["IndexingOutcome", "Library", "Upload", "UploadedVectors"]
