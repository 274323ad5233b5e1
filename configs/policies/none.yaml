# Nothing is quantized. The vision encoder keeps float32, for accuracy.
components:
  vit: fp32
  llm: bf16
  dit: bf16
  aux: bf16
