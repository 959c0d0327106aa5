"""Callers in Kubernetes pods: which pod each is in, and the files of its container. See docs/pods.md."""
