"""Reports: many runs' results, as means over seeds, in the formats that a paper needs."""
