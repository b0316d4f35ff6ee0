# Add instructions below. "configs" is the pool's base with its packages.
FROM configs
