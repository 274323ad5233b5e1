# No quantizer: layers train in float.
{}
