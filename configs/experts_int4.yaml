# 4-bit experts and 8-bit dense layers: what wint4 means on ERNIE, for any model.
quantization: mix_quant
dense_quant_type: wint8
moe_quant_type: wint4
