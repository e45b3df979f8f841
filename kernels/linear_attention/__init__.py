"""Linear attention, chunked on tensor cores."""
