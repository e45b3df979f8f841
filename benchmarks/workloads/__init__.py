"""What is benchmarked. `rows.py` lists the scoreboard; each other file holds one kind of work and its providers."""
