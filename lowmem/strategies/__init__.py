"""The strategies. Each family has a folder, with its public classes beside their machinery."""
