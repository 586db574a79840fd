"""The implementation of ask, caption and search, shared by commands, HTTP and evaluation."""
