"""Checkpoint and restore multi-node GPU jobs with RDMA on."""
