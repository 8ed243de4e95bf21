"""The blended model: fitting, storage and scoring."""
