"""The client of a KFP cluster: submit, schedule and doctor."""
