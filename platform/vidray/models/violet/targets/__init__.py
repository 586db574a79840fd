"""The targets of masked visual modeling. Each is a class here and an entry in `config.TARGETS`."""
