# Square weight tiles, so that the forward and the backward pass see the same weight.
qat_params: 9002
x_quantizer: {quant_tile_shape: [1, 16]}
w_quantizer: {quant_tile_shape: [16, 16]}
g_quantizer: {quant_tile_shape: [1, 16]}
