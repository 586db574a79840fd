from .errors import VidrayError as VidrayError
from .frames.decode import Frames as Frames
from .frames.decode import read_frames as read_frames
from .inference.answerer import Answerer as Answerer
from .inference.answerer import ask as ask
from .inference.answerer import caption as caption
from .inference.search import search as search
from .store import Store as Store

__version__: str
