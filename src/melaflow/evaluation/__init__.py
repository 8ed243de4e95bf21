"""Metrics, their confidence intervals, and comparisons of models."""
