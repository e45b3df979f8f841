"""Regenerates the tile tables."""
