"""The cases of the GPU benchmark."""
