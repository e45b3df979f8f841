"""Records repeated calls and replays them without the Python in between."""
