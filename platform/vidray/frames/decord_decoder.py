"""The optional decord decoder. vidray still validates the file and selects the frames."""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from av.video.frame import VideoFrame

from vidray.errors import DecodeError, VidrayError
from vidray.frames.render import Pixels
from vidray.frames.sampling import Trim
from vidray.frames.selective_decoder import SelectiveDecoder


class DecordDecoder(SelectiveDecoder):
    """Reads pixels with decord, which addresses frames by index."""

    def __init__(self, file: BinaryIO, trim: Trim, thread_count: int, stack: ExitStack) -> None:
        try:
            from decord import DECORDError, DECORDLimitReachedError, VideoReader
        except ImportError as error:
            raise VidrayError(
                "The decord decoder is not installed. Run: pip install 'vidray[decord]'"
            ) from error
        # `trim` is ignored, so that the file's frame count can be compared with decord's.
        super().__init__(file, Trim(), thread_count, stack)
        self._error_types = DECORDError, DECORDLimitReachedError, RuntimeError, StopIteration
        # decord copies a file object into memory, and expands "%d" in a path.
        is_on_disk = isinstance(getattr(file, "raw", None), io.FileIO)
        path = str(Path(file.name).absolute()) if is_on_disk and isinstance(file.name, str) else ""
        file.seek(0)
        try:
            path_or_file = path if path and "%" not in path else file
            self._reader = VideoReader(path_or_file, num_threads=thread_count)
        except self._error_types as error:
            raise _create_decord_error("opening the file failed") from error
        if len(self._reader) != (frame_count := len(self.timeline.seconds)):
            raise _create_decord_error(f"it counts {len(self._reader)} frames, not {frame_count}")
        self._last_index = 0
        # decord has already applied the display rotation.
        height, width, _ = self._read_pixels(0).shape
        if (width, height) != self.size and (height, width) == self.size:
            self.size, self.pixel_aspect = (width, height), 1 / self.pixel_aspect

    def decode_frames(self, indices: Sequence[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Yield each of the ascending timeline `indices` with its frame."""
        for index in indices:
            yield index, VideoFrame.from_ndarray(self._read_pixels(index), format="rgb24")

    def _read_pixels(self, index: int) -> Pixels:
        try:
            # If timestamps are in decode order, decord seeks to the wrong frame, so never seek.
            if self._reorder_delay and index:
                for _ in range(self._last_index + 1, index):
                    self._reader.next()
                frame = self._reader.next()
            else:
                frame = self._reader[index]
            self._last_index = index
            return frame.asnumpy()
        except self._error_types as error:
            raise _create_decord_error(f"decoding frame {index} failed") from error


def _create_decord_error(detail: str) -> DecodeError:
    return DecodeError(f"decord cannot read it: {detail}; use the pyav decoder")
