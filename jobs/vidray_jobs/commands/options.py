"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

StoreArgument = Annotated[str, Argument(help="A store's directory or s3:// URI.", metavar="STORE")]
_MODEL_HELP = (
    "An export directory, an MLflow URI, a hub id, or an endpoint as URL#MODEL. "
    "An export brings its own defaults for the other options."
)
Model = Annotated[
    str | None,
    Option(help=_MODEL_HELP, show_default="BLIP; SmolVLM2 for captions; CLIP for retrieval"),
]
_ENCODER_HELP = "An export directory, an MLflow URI, or an open_clip model."
EncoderModel = Annotated[str | None, Option(help=_ENCODER_HELP, show_default="CLIP ViT-B/16")]
Selector = Annotated[
    str | None,
    Option(help="uniform, topk, mmr, quantile or none.", show_default="mmr; uniform for captions"),
]
FrameCount = Annotated[
    int | None, Option("-k", help="The number of frames.", show_default="10; 5 for captions")
]
Fusion = Annotated[
    str | None, Option(help="mar, fid or early.", show_default="mar; early for chat models")
]
ShortlistSize = Annotated[
    int | None,
    Option(help="The number of clips that VIOLETv2 reranks.", show_default="the export's"),
]
Workers = Annotated[
    int | None, Option(help="The number of workers.", show_default="one per GPU, or per 8 cores")
]
