"""Foundations that know nothing of trees or averages: errors, argument checks, memory, files, torch's private names."""
