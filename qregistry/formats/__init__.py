"""How each producer spells a quantized weight on disk. One description both reads and writes."""
