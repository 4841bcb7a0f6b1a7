"""The built-in mixers. `hyenakit.layers` exports them."""
