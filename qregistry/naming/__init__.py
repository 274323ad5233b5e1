"""What layers are called, patterns over those names, and what model families do otherwise."""
