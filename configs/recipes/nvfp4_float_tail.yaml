# The production recipe, with the last two blocks left in float.
recipe: nvfp4
layers: {-2: skip, -1: skip}
