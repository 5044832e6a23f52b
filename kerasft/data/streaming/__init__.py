"""Trains on shards as they are read, without tokenizing or downloading them first."""
