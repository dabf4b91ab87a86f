"""Detection and speed benchmarks. They call rangead through its public API only."""
