# The production recipe: the transform, square weight tiles and unbiased gradients.
recipe: nvfp4_ref_rht_and_2d_quantization
w_quantizer: {quant_tile_shape: [16, 16], pow_2_second_scale: true}
g_quantizer: {quant_tile_shape: [1, 16], with_rht: true, stochastic_rounding: true}
