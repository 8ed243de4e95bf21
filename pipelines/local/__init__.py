"""The local runner, on kfp.local."""
