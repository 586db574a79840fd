"""The indexer, retriever and generator: batching around `vidray.inference`, without Ray."""
