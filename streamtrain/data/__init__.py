"""Episodes, loaders and datasets. This package never imports TensorFlow."""
