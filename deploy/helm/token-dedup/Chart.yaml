apiVersion: v2
name: token-dedup
description: The token-dedup gateway, in front of vLLM replicas that share published prompt openings between tenants
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"  # For the `sleep` action of a preStop hook.
