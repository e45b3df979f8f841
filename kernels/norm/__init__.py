"""Residual, dropout and normalisation."""
