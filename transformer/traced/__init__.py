"""Recognises modules by what their forward computes. Serves hand-written and Hugging Face models alike."""
