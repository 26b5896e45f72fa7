"""Durable work: run folders, their manifests and their shards. Knows no torch."""
