"""The command line, recipes and the demo."""
