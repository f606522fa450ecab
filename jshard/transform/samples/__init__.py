"""Batches of samples that differ in size: `Batch`, `shard_samples` and `map_samples`."""
