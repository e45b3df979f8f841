"""Masked attention."""
