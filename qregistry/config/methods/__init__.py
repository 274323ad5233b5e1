"""What a user or a checkpoint's block can ask for. Each method maps a layer to a `Scheme`."""
