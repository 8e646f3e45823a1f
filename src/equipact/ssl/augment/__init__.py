"""Random views of images, and the parameters that replay them."""
