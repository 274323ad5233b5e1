# A Hadamard transform along the tokens spreads outliers in the weight gradient's operands.
qat_params: 960109
x_quantizer: {quant_tile_shape: [1, 16], with_rht: true}
w_quantizer: {quant_tile_shape: [1, 16]}
g_quantizer: {quant_tile_shape: [1, 16], with_rht: true}
