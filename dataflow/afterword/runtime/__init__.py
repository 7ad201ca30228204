"""Runs one process of the dataflow: composition, checkpoints, config reload, the cluster and shutdown."""
