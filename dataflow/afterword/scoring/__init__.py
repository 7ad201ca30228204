"""Scores activations with checks, rubrics and outcome labels, and groups the scores by session."""
