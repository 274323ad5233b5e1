"""From a flag and a checkpoint's block to the config that gives each layer its scheme."""
