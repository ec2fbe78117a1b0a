"""What an average consists of: the accumulators, the rule of each, the counters, and their format in a checkpoint."""
