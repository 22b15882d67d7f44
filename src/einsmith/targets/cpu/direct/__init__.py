"""The direct convolution kernel, for layers with few channels in a group."""
