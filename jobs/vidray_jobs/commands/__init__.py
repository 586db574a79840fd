"""One module per group of commands. Commands import lazily, to reduce startup time."""
