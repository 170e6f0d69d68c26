"""Validating a run's checkpoints, and keeping the best."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from zoo.prediction.model import NetworkModel
from zoo.training.state import TrainingState
from zoo.training.validation import is_tumour_free, validate_model
from zoo_core.cases import Case
from zoo_core.checkpoints.checkpoint import Checkpoint
from zoo_core.checkpoints.config import Config, Score, TrainingRun
from zoo_core.checkpoints.weights import pack

NAMES_BY_RANK = ("best", "second")


@dataclass(frozen=True)
class CheckpointSaver:
    """Validates a network as the checkpoint that a user would load, and writes it by its rank."""

    run_directory: Path
    config: Config
    run: TrainingRun
    validation_cases: Sequence[Case]
    keep_count: int
    device: torch.device

    def validate_and_save(self, network: nn.Module, state: TrainingState) -> Score:
        """Score `network` on all sequences, write it as `last` and by rank, and update `state`."""
        run = self.run.changed({"steps": state.step, "minutes": round(state.seconds / 60, 1)})
        config = self.config.model_copy(update={"history": (*self.config.history, run)})
        checkpoint = self.add_scores(Checkpoint(config, pack(network)), subset_count=1)
        score = checkpoint.config.scores[0]
        rank = sum(earlier_dice > score.mean for earlier_dice in state.kept)
        checkpoint.write(self.run_directory / "last")
        if rank == 0 and state.kept and self.keep_count == 2:
            Checkpoint.read(self.run_directory / "best").write(self.run_directory / "second")
        if rank < self.keep_count:
            checkpoint.write(self.run_directory / NAMES_BY_RANK[rank])
        state.kept = sorted([*state.kept, score.mean], reverse=True)[: self.keep_count]
        state.since_best = 0 if rank == 0 else state.since_best + 1
        return score

    def score_best_on_all_subsets(self) -> Checkpoint:
        """Score `best` on every subset of sequences that it accepts, rewrite it and return it."""
        best = Checkpoint.read(self.run_directory / "best")
        if len(best.config.scores) < len(best.config.accepts):
            best = self.add_scores(best, len(best.config.accepts))
            best.write(self.run_directory / "best")
        return best

    def add_scores(self, checkpoint: Checkpoint, subset_count: int) -> Checkpoint:
        """Return `checkpoint` with scores for the first `subset_count` subsets that cases have."""
        config = checkpoint.config
        cases = [case for case in self.validation_cases if not is_tumour_free(case)]
        subsets = [
            subset
            for subset in config.accepts
            if any(set(subset) <= case.sequences.keys() for case in cases)
        ]
        scores = validate_model(
            NetworkModel(checkpoint, self.device),
            self.validation_cases,
            subsets[len(config.scores) : subset_count],
            check_content=False,  # Preprocessing for the cache has already checked each case.
        )
        config = config.model_copy(update={"scores": config.scores + scores})
        return replace(checkpoint, config=config)
