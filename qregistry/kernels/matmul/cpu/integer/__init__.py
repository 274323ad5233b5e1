"""Integer weights times int8 inputs, by the dot-product instructions of x86 processors."""
