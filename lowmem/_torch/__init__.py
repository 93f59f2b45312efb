"""Every use of a private name of torch, and what differs between its versions."""
