"""Runs in a store, and which of them is the champion."""
