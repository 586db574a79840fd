"""Errors with their own HTTP status. Any other `VidrayError` is a client error, status 400."""

from vidray.errors import VidrayError

UPLOADS_DISABLED_MESSAGE = (
    "Uploads are disabled. Specify a clip of the store by its id; GET /v1/videos lists them."
)


class ServiceError(VidrayError):
    status = 500
    retry_after_seconds: int | None = None


class ForbiddenError(ServiceError):
    status = 403


class NotFoundError(ServiceError):
    status = 404

    @classmethod
    def from_video_id(cls, video_id: str) -> "NotFoundError":
        return cls(f"There is no video {video_id[:100]!r}. GET /v1/videos lists the ids.")


class ConflictError(ServiceError):
    status = 409


class NotReadyError(ConflictError):
    retry_after_seconds = 1


class CorruptFramesError(NotReadyError):
    """An upload's frames file was corrupt, and is being rebuilt."""


class CorruptUploadError(ConflictError):
    """An upload's source file or its record is corrupt. Neither can be rebuilt."""


class EndpointError(ServiceError):
    """The remote generator failed."""

    status = 502


class UnavailableError(ServiceError):
    status = 503
    retry_after_seconds = 2


class ModelUnavailableError(UnavailableError):
    """A replica cannot fetch or load its model, so it fails every request."""
