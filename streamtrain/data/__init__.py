"""Episodes, loaders and datasets. Free of TensorFlow."""
