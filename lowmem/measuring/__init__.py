"""The memory meter, and the logs of allocations in real runs and dry runs."""
