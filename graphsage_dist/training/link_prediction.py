"""The LightningModule for unsupervised link prediction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphsage_dist.config import ModelConfig, TrainConfig
from graphsage_dist.graph.schema import Relation
from graphsage_dist.models.decoder import Decoder
from graphsage_dist.models.embedder import Embedder, InputDimensions
from graphsage_dist.models.losses import LinkEmbeddings, compute_logistic_loss, compute_softmax_loss
from graphsage_dist.models.ranking import compute_validation_score, count_outranked_negatives
from graphsage_dist.models.retrieval import RECALL
from graphsage_dist.sampling.batch import LinkBatch
from graphsage_dist.training.recall_estimator import RecallEstimator
from graphsage_dist.training.task import TaskModule


class LinkPredictionModule(TaskModule):
    """Trains an embedder to score linked pairs of nodes above negative pairs.

    A decoder also reconstructs each node's behavior inputs (transaction aggregates) from its embedding. A batch has a
    tree of sampled neighbors for each node type, whose roots are the nodes to embed. Only validation needs
    `node_counts`, the number of nodes of each type.
    """

    def __init__(
        self,
        relations: Sequence[Relation],
        input_dimensions: InputDimensions,
        model: ModelConfig,
        train: TrainConfig,
        node_counts: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.config = train
        self.embedder = Embedder(relations, input_dimensions, model)
        self.decoder = Decoder(self.embedder, input_dimensions.behavior, input_dimensions.flow)
        self._validation_counts: list[Tensor] = []
        self._recall_estimator = RecallEstimator(node_counts)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.config.lr, fused=True)

    def load_initial_weights(self, weights: dict[str, Tensor]) -> None:
        """Load an embedder's weights for a warm start, and freeze its behavior part.

        The decoder of that part is not saved, and training against a new random decoder would corrupt the part.
        """
        self.embedder.load_state_dict(weights)
        self.embedder.behaviour.requires_grad_(False)
        self.decoder.requires_grad_(False)

    @property
    def saved_module(self) -> torch.nn.Module:
        return self.embedder

    def compute_loss(self, batch: LinkBatch) -> Tensor:
        """Return the link loss, averaged over the batch's pairs, plus the weighted reconstruction error."""
        root_embeddings = self.embedder(batch)
        compute_link_loss = compute_softmax_loss if self.config.loss == "softmax" else compute_logistic_loss
        link_groups = _group_link_embeddings(batch, root_embeddings)
        pair_count = sum(len(group.sources) for group in link_groups)
        terms = [compute_link_loss(group, self.config) * (len(group.sources) / pair_count) for group in link_groups]
        if batch.behavior_inputs:
            for tree, embeddings in zip(batch.trees, root_embeddings, strict=True):
                error = self.decoder(
                    tree.node_type_index,
                    tree.nodes,
                    embeddings,
                    batch.behavior_inputs[tree.node_type_index],
                    batch.random_key,
                )
                terms.append(error * (self.config.reconstruction_weight / sum(batch.segment_lengths)))
        return sum(terms[1:], terms[0])  # starting from 0 would add a tensor operation

    def compute_training_loss(self, batch: LinkBatch) -> Tensor:
        return self.compute_loss(batch)

    def validation_step(self, batch: LinkBatch) -> None:
        root_embeddings = self.embedder(batch)
        self._recall_estimator.add_batch(batch, root_embeddings)
        link_groups = _group_link_embeddings(batch, root_embeddings)
        self._validation_counts += [count_outranked_negatives(group) for group in link_groups]

    def on_validation_epoch_end(self) -> None:
        """Log the AUCs against other pairs' targets and against uniform negatives, the estimated recall and `score`."""
        counts = torch.stack(self._validation_counts).sum(0)
        self._validation_counts.clear()
        correct_counts, comparison_counts = self.trainer.strategy.reduce(counts, reduce_op="sum").unbind(1)
        auc, auc_uniform = ((correct_counts + 0.5) / (comparison_counts + 1)).tolist()  # 0.5 without comparisons
        recall = self._recall_estimator.compute_and_reset(self.trainer.strategy.all_gather)
        score = compute_validation_score(auc, auc_uniform, recall)
        # `sync_dist` averages the ranks' recalls, which are of equally many pairs.
        self.log_dict({"auc": auc, "auc_uniform": auc_uniform, RECALL: recall, "score": score}, sync_dist=True)


def _group_link_embeddings(batch: LinkBatch, root_embeddings: list[Tensor]) -> list[LinkEmbeddings]:
    """Split `root_embeddings` into the sources, targets and uniform negatives of each edge type in `batch`."""
    embeddings = torch.cat(root_embeddings) if len(root_embeddings) > 1 else root_embeddings[0]  # avoids a copy
    segments = embeddings.split(batch.segment_lengths)
    return [
        LinkEmbeddings(
            segments[links.source_segment], segments[links.target_segment], segments[links.uniform_segment], links
        )
        for links in batch.link_labels
    ]
