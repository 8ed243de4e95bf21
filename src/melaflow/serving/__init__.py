"""`melaflow serve`: a model behind the REST form of the Open Inference Protocol (KServe V2)."""
