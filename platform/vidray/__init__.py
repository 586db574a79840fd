"""vidray's core library, which runs without Ray. `__init__.pyi` lists the lazy exports."""

import lazy_loader

__version__ = "0.3.0.dev0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
