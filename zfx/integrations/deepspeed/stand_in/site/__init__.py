"""The folder that `zfx run --as-deepspeed` puts first on the path."""
