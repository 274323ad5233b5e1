# wint4, with 8 bits for the projections that suffer most: v_proj and down_proj. Engines need one
# scheme for the layers that they fuse, so q and k go with v, and an expert stays whole in 4 bits.
quantization: wint4
rules:
  're:(?!(.*\.)?experts\.).*down_proj$': wint8
  q_proj: wint8
  k_proj: wint8
  v_proj: wint8
