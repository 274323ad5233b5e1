# Each component's usual module names, and the flag that each quantized tag stands for.
# A layer belongs to the first component that names it. Convolutions are never quantized.
vit:
  modules: [vit, visual, vision_encoder, vision_tower, vision_model]
  recipes:
    fp8: &fp8 {quantization: tensor_wise_fp8, algorithm: rtn}
aux:
  modules: [state_encoder, action_encoder, action_decoder, vl_self_attention, multi_modal_projector]
dit:
  modules: [dit, dit_cross_kv, action_head.model]
  recipes:
    fp8: *fp8
    nvfp4:
      <<: *fp8
      rules:
        transformer_blocks.*.ff.net.0.proj: &nvfp4 {quantization: modelopt_fp4, algorithm: rtn}
        transformer_blocks.*.ff.net.2: *nvfp4
llm:
  modules: [llm, language_model, text_model]
  recipes:
    fp8: *fp8
    nvfp4:
      quantization: modelopt_fp4
      calibrated: {quant_algo: NVFP4_AWQ}
      rules:
        self_attn.o_proj: *fp8
        mlp.down_proj: *fp8
