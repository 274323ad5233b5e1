"""qregistry's torch backend. It needs no model library, and importing it patches nothing."""
