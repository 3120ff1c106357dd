# Train on Ray, even with one trainer.
engine: ray
