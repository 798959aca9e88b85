"""What the less exact algorithms may differ by, as a share of the largest result."""

#: Its transforms, like an FFT's, add terms of very different sizes.
WINOGRAD = 1e-4
#: TF32 keeps 10 bits of each factor.
TF32 = 2e-3
