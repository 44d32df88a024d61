"""streamtrain's Keras layers. Saved models depend on their class names, config keys and attribute names."""
