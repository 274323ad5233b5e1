# FP8 weights and inputs in the three large components, and in vl_self_attention's feed-forward.
components:
  vit: fp8
  llm: fp8
  dit: fp8
  aux:
    precision: fp16
    recipe:
      rules:
        vl_self_attention.*ff.net.0.proj: &fp8 {quantization: tensor_wise_fp8, algorithm: rtn}
        vl_self_attention.*ff.net.2: *fp8
