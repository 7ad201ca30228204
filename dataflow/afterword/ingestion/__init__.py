"""Decodes the messages of each input format into activations, their fragments and outcomes."""
