"""One module per benchmark row, whose `measure_row(inputs)` yields its results."""
