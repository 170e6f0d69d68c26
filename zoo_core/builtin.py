"""What the core itself registers, through the same hooks as any plugin."""

from zoo_core.hookspecs import AggregatorSpec, Spec, hookimpl


@hookimpl
def zoo_aggregators() -> list[Spec]:
    """Register the mean, the weighted mean and the majority vote."""
    module = "zoo_core.inference.aggregators"
    return [
        Spec("mean", f"{module}:Mean", "The mean probability"),
        AggregatorSpec(
            "weighted-mean",
            f"{module}:WeightedMean",
            "A mean with given or fitted weights",
            fit_rank=10,
        ),
        Spec("vote", f"{module}:Vote", "The majority of the members' masks"),
    ]


@hookimpl
def zoo_recipes() -> list[Spec]:
    """Register the fine-tuning recipe."""
    summary = "Tunes any trained 3D network, given with --from"
    return [Spec("fine-tune", "zoo_core.training.recipe:FINE_TUNE", summary)]
