from .application import build as build
from .lifecycle import start as start
from .lifecycle import stop as stop
from .settings import ServeSettings as ServeSettings
