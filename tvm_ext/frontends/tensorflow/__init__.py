"""TensorFlow and Keras models, which TensorFlow's own converter turns into TFLite."""
