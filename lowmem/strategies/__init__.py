"""The strategies. Each family has a file or a folder, with its public classes beside their machinery."""
