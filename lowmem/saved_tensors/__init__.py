"""The one chain of hooks that every tensor saved for backward passes through."""
