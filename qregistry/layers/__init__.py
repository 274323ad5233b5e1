"""Installing a quantized weight in a framework's layer, and multiplying by it."""
