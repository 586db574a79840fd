"""Writes videos with a given codec, container and GOP structure."""

from support.videos import create_texture_frames, encode_video

_GOP_PARAMETERS = "keyint={gop_size}:bframes={b_frame_count}:b-adapt=0:scenecut=0"
_GOP_OPTIONS = {"g": "{gop_size}"}
_MPEG_OPTIONS = _GOP_OPTIONS | {"bf": "{b_frame_count}"}
_VPX_OPTIONS = _GOP_OPTIONS | {"auto-alt-ref": "1", "lag-in-frames": "{lag}", "cpu-used": "8"}


def _define_x264_case(extra_parameters=""):
    return "libx264", {"x264-params": _GOP_PARAMETERS + extra_parameters}


def _define_x265_case(extra_parameters=""):
    thread_parameters = ":pools=none:frame-threads=1:log-level=none"
    return "libx265", {"x265-params": _GOP_PARAMETERS + thread_parameters + extra_parameters}


# The codec and the option templates of each file name.
CODEC_CASES = {
    "h264.mp4": _define_x264_case(),
    "h264_open.mp4": _define_x264_case(":open-gop=1"),
    "h264_open.mkv": _define_x264_case(":open-gop=1:b-pyramid=strict"),
    "h264_open.ts": _define_x264_case(":open-gop=1"),
    "h264_refresh.mp4": _define_x264_case(":intra-refresh=1"),
    "h264_interlaced.mov": _define_x264_case(":interlaced=1"),
    "h264.flv": _define_x264_case(),
    "h264.avi": _define_x264_case(),
    "h264_open.avi": _define_x264_case(":open-gop=1"),
    "h264.h264": _define_x264_case(),
    "hevc_open.mp4": _define_x265_case(),
    "hevc_closed.ts": _define_x265_case(":open-gop=0"),
    "hevc_layers.mkv": _define_x265_case(":temporal-layers=3"),
    "mpeg2.ts": ("mpeg2video", _MPEG_OPTIONS),
    "mpeg2.mkv": ("mpeg2video", _MPEG_OPTIONS),
    "mpeg4.mp4": ("mpeg4", _MPEG_OPTIONS),
    "mpeg4.avi": ("mpeg4", _MPEG_OPTIONS),
    "vp8.webm": ("libvpx", _VPX_OPTIONS),
    "vp9.webm": ("libvpx-vp9", _VPX_OPTIONS),
    "av1.mp4": ("libsvtav1", _GOP_OPTIONS | {"preset": "11"}),
    "wmv2.wmv": ("wmv2", _GOP_OPTIONS),
    "flv1.flv": ("flv", _GOP_OPTIONS),
    "ffv1.mkv": ("ffv1", _GOP_OPTIONS),
}


def write_codec_case(path, frame_count, gop_size, b_frame_count, fps=10, size=(64, 48), seed=0):
    """Write a scrolling texture with the codec of `CODEC_CASES[path.name]`, and return `path`."""
    codec, option_templates = CODEC_CASES[path.name]
    template_values = {
        "gop_size": gop_size,
        "b_frame_count": b_frame_count,
        "lag": 4 * b_frame_count,
    }
    options = {
        name: template.format(**template_values) for name, template in option_templates.items()
    }
    frames = create_texture_frames(frame_count, size, seed)
    return encode_video(path, frames, fps=fps, codec=codec, options=options)
