"""Strategies that take weights off the device, such as Shard."""
