"""The ways to get the average out: as a model that stays current, a swap, or a copy."""
