# NVFP4 in blocks of 16 for inputs, weights and gradients.
qat_params: 6010
x_quantizer: {quant_tile_shape: [1, 16]}
w_quantizer: {quant_tile_shape: [1, 16]}
g_quantizer: {quant_tile_shape: [1, 16]}
