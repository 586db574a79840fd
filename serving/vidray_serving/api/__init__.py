"""The HTTP interface: FastAPI routes and middleware around `Service`."""
