# Search these ranges with `train -m search=default`. They use Hydra's command-line sweep syntax.
trials: 20
space:
  train.lr: tag(log, interval(5e-4, 1e-2))
  train.temperature: interval(0.1, 0.5)
  train.uniform_weight: interval(0.1, 1.0)
  model.dropout: interval(0.1, 0.7)
  model.hidden: choice(64, 128, 256)
