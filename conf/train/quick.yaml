# Train for only a few steps, to test an installation or a configuration.
max_steps: 40
validate_every: 20
