apiVersion: v2
name: ranksnap
description: Checkpoint and restore multi-node GPU jobs with RDMA on
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
