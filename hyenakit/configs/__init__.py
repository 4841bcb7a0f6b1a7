"""The Hydra configs of `hyenakit train`."""
