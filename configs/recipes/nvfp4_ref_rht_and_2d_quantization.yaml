# The Hadamard transform and square weight tiles together.
qat_params: 9003
x_quantizer: {quant_tile_shape: [1, 16], with_rht: true}
w_quantizer: {quant_tile_shape: [16, 16]}
g_quantizer: {quant_tile_shape: [1, 16], with_rht: true}
