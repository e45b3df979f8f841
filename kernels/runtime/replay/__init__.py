"""Replays the launches of a repeated call, without the Python between them."""
