"""The retriever interface, frame indexes and frame selectors."""
