"""The parts of a tiled matrix product that `projection`, `linear` and `swiglu` share."""
