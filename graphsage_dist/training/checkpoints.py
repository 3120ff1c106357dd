"""Lightning plugins that save checkpoints and metrics. An epoch here is the steps between two validations."""

import math
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from graphsage_dist.errors import Failure
from graphsage_dist.models.retrieval import RECALL
from graphsage_dist.models.weights import save_tensors

PROGRESS_INTERVAL_STEPS = 10
PROGRESS_METRICS = ("loss", "auc", RECALL)
ProgressCallback = Callable[[int, dict[str, float]], None]  # takes the step and the latest metrics


class AtomicCheckpointIO(TorchCheckpointIO):
    """Saves checkpoints atomically. Lightning's default copies a temporary file, so a kill can leave a partial one."""

    def __init__(self, on_saved: Callable[[], None]) -> None:
        self.on_saved = on_saved

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        save_tensors(checkpoint, Path(path))
        self.on_saved()


class ResumableCheckpoint(ModelCheckpoint):
    """Overwrites one checkpoint after every epoch except the last.

    Resuming from a checkpoint of the last epoch would skip both early stopping and the final weight averaging.
    """

    def __init__(self, checkpoint_path: Path) -> None:
        super().__init__(
            checkpoint_path.parent, checkpoint_path.stem, enable_version_counter=False, save_on_train_epoch_end=True
        )

    @property
    def state_key(self) -> str:
        """The key of this callback's state in a checkpoint. Unlike Lightning's default, it survives a class rename."""
        return "ResumableCheckpoint" + super().state_key.removeprefix(type(self).__qualname__)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        is_last_epoch = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if not is_last_epoch:
            super().on_train_epoch_end(trainer, module)


class MetricsHistoryCallback(Callback):
    """Reports progress, and records each epoch's metrics in checkpoints and for TensorBoard."""

    def __init__(self, report_progress: ProgressCallback, tensorboard_directory: Path) -> None:
        self.report_progress = report_progress
        self.tensorboard_directory = tensorboard_directory
        self.epoch_metrics: list[dict[str, float]] = []
        self._event_writer: Any = None
        self._reported_interval_count = 0

    @property
    def state_key(self) -> str:
        """The key under which existing checkpoints store this callback's state."""
        return "History"

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        interval_count = trainer.global_step // PROGRESS_INTERVAL_STEPS
        if interval_count > self._reported_interval_count and trainer.is_global_zero:
            self._reported_interval_count = interval_count
            metrics = self.epoch_metrics[-1] if self.epoch_metrics else {}
            reported_metrics = {name: metrics[name] for name in PROGRESS_METRICS if name in metrics}
            self.report_progress(trainer.global_step, reported_metrics)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        metrics = {name: round(float(value), 4) for name, value in trainer.callback_metrics.items()}
        if not math.isfinite(metrics["loss"]):
            raise Failure(f"The loss is {metrics['loss']} at step {trainer.global_step}. Lower train.lr.")
        self.epoch_metrics.append({"step": trainer.global_step, **metrics})
        if trainer.is_global_zero and find_spec("tensorboardX"):  # tensorboardX is optional for training
            self._write_tensorboard_events(trainer.global_step, metrics)

    def _write_tensorboard_events(self, step: int, metrics: dict[str, float]) -> None:
        """Write `metrics` synchronously. TensorBoard's writer thread dies on a full disk, and training then hangs."""
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter
        from tensorboardX.summary import scalar

        if not self._event_writer:
            self.tensorboard_directory.mkdir(exist_ok=True)
            self._event_writer = RecordWriter(str(self.tensorboard_directory / f"events.out.tfevents.{time.time_ns()}"))
        for name, value in metrics.items():
            event = Event(wall_time=time.time(), step=step, summary=scalar(name, value))
            self._event_writer.write(event.SerializeToString())
        self._event_writer.flush()

    def close(self) -> None:
        """Close the TensorBoard file."""
        if self._event_writer:
            self._event_writer.close()

    def state_dict(self) -> dict[str, Any]:
        return {"rounds": self.epoch_metrics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch_metrics = state["rounds"]
