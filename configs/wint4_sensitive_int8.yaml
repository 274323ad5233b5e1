# wint4, with 8 bits for the projections that suffer most: v_proj and down_proj.
quantization: wint4
rules:
  down_proj: wint8
  v_proj: wint8
