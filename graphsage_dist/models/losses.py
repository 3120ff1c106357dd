"""Link prediction losses. In the equations, u and v are the embeddings of a positive pair's source and target."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsage_dist.config import TrainConfig
from graphsage_dist.sampling.batch import LinkLabels

MASKED_LOGIT = -60.0  # its exponential is negligible, but is not a subnormal number, which would be slow
MAX_LOGIT = -MASKED_LOGIT


class LinkEmbeddings(NamedTuple):
    """The embeddings of one edge type's positive pairs and uniformly sampled negatives in a batch."""

    sources: Tensor  # (pairs, dimensions)
    targets: Tensor  # (pairs, dimensions)
    uniform: Tensor  # (negatives, dimensions)
    labels: LinkLabels  # has the masks of the false negatives


def compute_softmax_loss(embeddings: LinkEmbeddings, config: TrainConfig) -> Tensor:
    """Return the mean over pairs of ½ L(u, other targets) + ½ L(v, other sources) + Q · L(u, uniform negatives).

    L(x, N) = log(1 + Σ over n in N of exp((x·n − u·v) / τ)) is the softmax cross-entropy of the positive pair, without
    false negatives. τ is `temperature` and Q is `uniform_weight`. The in-batch terms teach the graph's structure, and
    the uniform term the targets' popularity.
    """
    sources = embeddings.sources / config.temperature
    positive_logits = (sources * embeddings.targets).sum(1)
    in_batch_logits = (sources @ embeddings.targets.T).masked_fill_(embeddings.labels.false_in_batch_mask, MASKED_LOGIT)
    uniform_logits = (sources @ embeddings.uniform.T).masked_fill_(embeddings.labels.false_uniform_mask, MASKED_LOGIT)
    log_sums = torch.stack([in_batch_logits.logsumexp(1), in_batch_logits.logsumexp(0), uniform_logits.logsumexp(1)])
    in_batch_margins, uniform_margins = (log_sums - positive_logits).split(2)
    in_batch_loss = _MeanSoftplus.apply(in_batch_margins, None)
    return in_batch_loss + config.uniform_weight * _MeanSoftplus.apply(uniform_margins, None)


def compute_logistic_loss(embeddings: LinkEmbeddings, config: TrainConfig) -> Tensor:
    """Return the GraphSAGE paper's loss: the mean of −log σ(u·v) − Q · mean over uniform negatives n of log σ(−u·n).

    Q is `uniform_weight`. If `negatives` is 0, each pair has one negative of its own. A false negative contributes 0.
    """
    positive_logits = (embeddings.sources * embeddings.targets).sum(1)
    if config.negatives:
        negative_logits = embeddings.sources @ embeddings.uniform.T
        false_negative_mask = embeddings.labels.false_uniform_mask
    else:
        negative_logits = (embeddings.sources * embeddings.uniform).sum(1)
        false_negative_mask = embeddings.labels.false_uniform_mask.diagonal()
    positive_loss = _MeanSoftplus.apply(-positive_logits, None)
    return positive_loss + config.uniform_weight * _MeanSoftplus.apply(negative_logits, false_negative_mask)


class _MeanSoftplus(torch.autograd.Function):
    """The mean of log(1 + eˣ) = −log σ(−x), in few passes. Torch's softplus uses log1p, which is slow on CPUs.

    Elements in `ignore_mask` count as 0. The value stops growing at x = MAX_LOGIT, but the gradient is right for any x.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, ignore_mask: Tensor | None) -> Tensor:
        negated = x.neg()
        if ignore_mask is not None:
            negated.masked_fill_(ignore_mask, MAX_LOGIT)
        probabilities = negated.clamp_(-MAX_LOGIT, MAX_LOGIT).sigmoid_()
        ctx.save_for_backward(probabilities)
        return probabilities.log().sum() / -x.numel()

    @staticmethod
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor, None]:
        (probabilities,) = ctx.saved_tensors
        scale = output_gradient / probabilities.numel()
        return torch.addcmul(scale, probabilities, scale, value=-1), None  # scale · (1 − σ(−x))
