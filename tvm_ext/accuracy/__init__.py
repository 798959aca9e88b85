"""What a whole model's outputs are held to, by `check` and by `bench`."""
