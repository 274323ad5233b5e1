# Blocks of 32 with power-of-two scales, the transform and unbiased gradients.
x_quantizer: {quant_tile_shape: [1, 32], pow_2_scales: true, with_rht: true}
w_quantizer: {quant_tile_shape: [1, 32], pow_2_scales: true}
g_quantizer: {quant_tile_shape: [1, 32], pow_2_scales: true, with_rht: true, stochastic_rounding: true}
