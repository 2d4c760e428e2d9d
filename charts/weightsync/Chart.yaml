apiVersion: v2
name: weightsync
description: Fast, verified weight updates from RL trainers to rollout engines
type: application
version: 0.1.0
appVersion: 0.1.0
# Pod-bound tokens name their node from 1.30.
kubeVersion: ">=1.30.0-0"
annotations:
  licenses: Apache-2.0
