"""vidray's HTTP service and web page, as a Ray Serve application."""

import lazy_loader

# This import sets the environment variables that Ray and MLflow read when they are imported.
import vidray_pipelines  # noqa: F401

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
